"""The executor's stand-in for the host in a pod. Nothing that the pod sends is trusted."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from executor_service.graph.model import Node, RunContext, Step, Workflow
from executor_service.graph.outcomes import Completed, Failed, Skipped, Stopped, StopReason
from executor_service.launchers.errands import Errands
from executor_service.launchers.folders import RunFolders
from executor_service.launchers.interface import News, Order, Spending, Tried
from executor_service.launchers.pods.link import Link
from executor_service.launchers.pods.program import PodSide
from executor_service.launchers.pods.steps import Packed, StepSender, unpack
from executor_service.launchers.run_context import LiveRunContext, Sessions
from executor_service.lifecycle.run import Run
from executor_service.processes.stopping import Stoppable
from runtally_api.accounting.v1.events_pb2 import Usage
from service_kit.errors import FailedPrecondition, PermissionDenied, RuntallyError

# How long a pod has to end an attempt that was stopped, or to leave a run.
_ANSWER_SECONDS = 30.0
_TEXT_CHARACTERS = 250
_RESPONSE_BYTES = 16 * 1024


class _ExecutorSide:
    """Implements `ExecutorSide`, for the runs and attempts that this pod was given."""

    def __init__(self, on_leaving: Callable[[], None]) -> None:
        self.sessions: dict[str, Sessions] = {}
        # Kept after their end, since a job that a node left behind may go on spending.
        self.attempts: dict[int, Callable[[News], None]] = {}
        self._on_leaving = on_leaving

    def news(self, attempt: int, news: News) -> None:
        _check(news.responses, news.session_id, news.activity)
        self.attempts[attempt](news)

    def leaving(self) -> None:
        self._on_leaving()

    async def load_session(self, run_id: str, key: str) -> str:
        return await self._sessions_of(run_id).load(key)

    async def keep_session(self, run_id: str, key: str, session_id: str) -> None:
        _check([], session_id)
        await self._sessions_of(run_id).keep(key, session_id)

    def _sessions_of(self, run_id: str) -> Sessions:
        if run_id not in self.sessions:
            raise PermissionDenied("this pod does not work for that run")
        return self.sessions[run_id]


class PodHost:
    """Implements `Host`. `start` is called whenever the pod is needed."""

    def __init__(
        self, data_dir: Path, start: Callable[[], None], on_leaving: Callable[[], None]
    ) -> None:
        self._data_dir = data_dir
        self._start = start
        self._side = _ExecutorSide(on_leaving)
        self._steps: dict[str, StepSender] = {}
        self._numbers = itertools.count(1)
        self.link = Link(self._side)
        self.errands = cast("Errands", _RemoteErrands(self.link, start))

    @asynccontextmanager
    async def enter(
        self, run: Run, top: Run, workflow: Workflow, files: Mapping[str, str], sessions: Sessions
    ) -> AsyncIterator[RunContext]:
        self._start()
        await self.link.ask(PodSide.enter, run, top, dict(files))
        self._side.sessions[run.id], self._steps[run.id] = sessions, StepSender()
        try:
            # Conditions and gates are worked out here, and may name the run's folders.
            folders = replace(RunFolders.of(self._data_dir, run), creates=False)
            env = workflow.settings.env
            yield LiveRunContext(run, top, workflow, files, folders, sessions, env, embedded=False)
        finally:
            del self._side.sessions[run.id], self._steps[run.id]
            with suppress(RuntallyError, TimeoutError):
                await asyncio.wait_for(self.link.ask(PodSide.leave, run.id), _ANSWER_SECONDS)

    def attempt(
        self, node: Node, step: Step, order: Order, block: Stoppable, tell: Callable[[News], None]
    ) -> "_RemoteAttempt":
        number, run_id = next(self._numbers), step.run.run_id

        def begin() -> asyncio.Future[tuple[Packed, Spending]]:
            change = self._steps[run_id].pack(step)
            return self.link.ask(PodSide.attempt, number, run_id, node.digest, order, change)

        def stop(why: Stopped) -> None:
            self.link.tell(PodSide.stop, number, why)

        attempt = _RemoteAttempt(begin, stop, tell, block, node.is_script)
        self._side.attempts[number] = attempt.take_news
        return attempt


class _RemoteErrands:
    """Has the methods of `Errands`."""

    def __init__(self, link: Link, start: Callable[[], None]) -> None:
        self._link = link
        self._start = start

    def __getattr__(self, name: str) -> Any:
        self._start()
        return partial(self._link.ask, getattr(Errands, name))


class _RemoteAttempt:
    """Implements `HostedAttempt`. The pod both runs and finishes it."""

    def __init__(
        self,
        begin: Callable[[], asyncio.Future[tuple[Packed, Spending]]],
        stop: Callable[[Stopped], None],
        tell: Callable[[News], None],
        block: Stoppable,
        is_script: bool,
    ) -> None:
        self._begin: Callable[[], asyncio.Future[tuple[Packed, Spending]]] | None = begin
        self._stop = stop
        self._tell = tell
        self._block = block
        self._is_script = is_script
        self._answer: asyncio.Future[tuple[Packed, Spending]] | None = None
        self._session_id = ""

    def take_news(self, news: News) -> None:
        self._session_id = news.session_id
        self._tell(news)

    async def run(self) -> Tried:
        assert self._begin
        self._answer, self._begin = self._begin(), None
        try:
            await asyncio.wait([self._answer])
        except asyncio.CancelledError:
            self._stop(self._block.stopped or Stopped(StopReason.SHUTDOWN, "it was interrupted"))
            await asyncio.wait([self._answer])
            raise
        return self._result()[0]

    async def finish(self, outcome: Tried | None) -> tuple[Tried, Spending]:
        if self._answer is None:
            outcome, spending = self._block.stopped or outcome, Spending([])
            assert outcome
            return outcome, spending
        await asyncio.wait([self._answer], timeout=_ANSWER_SECONDS)
        outcome, spending = self._result()
        self._answer.cancel()
        self._answer = None  # This object outlives its output.
        if not isinstance(outcome, Completed):
            outcome = self._block.stopped or outcome
        return outcome, spending

    def _result(self) -> tuple[Tried, Spending]:
        assert self._answer
        try:
            if not self._answer.done():
                raise FailedPrecondition("its pod did not answer")
            packed, spending = self._answer.result()
            if isinstance(outcome := unpack(packed), Skipped):
                raise FailedPrecondition("its pod cannot skip it")
            own_session = outcome.session_id if isinstance(outcome, Completed) else ""
            _check(spending.responses, spending.session_id, own_session)
        except RuntallyError as error:
            # Accounting takes a script with no report at all to have spent nothing.
            unknown = [Usage(response_id="unreported")] if self._is_script else []
            return Failed(str(error)), Spending(unknown, self._session_id, True, all_reported=False)
        return outcome, spending


def _check(responses: list[Usage], *texts: str) -> None:
    """These go into events and tables as they are."""
    if any(len(text) > _TEXT_CHARACTERS for text in texts) or any(
        usage.ByteSize() > _RESPONSE_BYTES for usage in responses
    ):
        raise FailedPrecondition("its pod sent a report that is too large")
