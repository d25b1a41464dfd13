"""The program in a run's pod. It does what its executor asks, with the local launcher's host."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import NoReturn, Protocol

import grpc
from msgspec import Struct
from msgspec.structs import replace

from executor_service.graph.model import Node, Work, Workflow
from executor_service.graph.outcomes import Failed, Stopped
from executor_service.launchers.attempts import failure_from
from executor_service.launchers.folders import RunFolders
from executor_service.launchers.interface import News, Order, Spending, Tried
from executor_service.launchers.loading import load_for
from executor_service.launchers.local import LocalHost, LocalLauncher
from executor_service.launchers.pods.link import METHOD, SERVICE, Link
from executor_service.launchers.pods.steps import (
    Packed,
    StepChange,
    StepReceiver,
    pack_concealed,
    revealed,
)
from executor_service.lifecycle.run import Run
from executor_service.processes.stopping import Stoppable, StopScope
from executor_service.processes.watchdog import Watchdog
from executor_service.providers import get_provider
from executor_service.workspaces.branches import is_never_over
from executor_service.workspaces.model import Workspace
from service_kit.channels import from_rpc_error, open_aio_channel
from service_kit.errors import FailedPrecondition, RuntallyError, Unavailable
from service_kit.logs import get_logger

log = get_logger(__name__)

_CONNECT_SECONDS = 30


class ExecutorSide(Protocol):
    """All that a pod may ask of its executor."""

    def news(self, attempt: int, news: News) -> None: ...

    def leaving(self) -> None:
        """The pod has been told to end."""

    async def load_session(self, run_id: str, key: str) -> str: ...

    async def keep_session(self, run_id: str, key: str, session_id: str) -> None: ...


class _RemoteSessions(Struct, frozen=True):
    """Implements `Sessions`."""

    link: Link
    run_id: str

    async def load(self, key: str) -> str:
        return await self.link.ask(ExecutorSide.load_session, self.run_id, key)

    async def keep(self, key: str, session_id: str) -> None:
        await self.link.ask(ExecutorSide.keep_session, self.run_id, key, session_id)


class _Entered(Struct, frozen=True):
    workflow: Workflow
    steps: StepReceiver
    until_left: AsyncExitStack


class PodSide:
    """All that an executor may ask of a pod, besides errands."""

    def __init__(self, data_dir: Path) -> None:
        self._watchdog = Watchdog("pod", None, has_beats=True)
        launcher = LocalLauncher(data_dir, self._watchdog, is_never_over, embedded=False)
        self._is_winding_down = False
        self._host = LocalHost(launcher, lambda: self._is_winding_down)
        self._runs: dict[str, _Entered] = {}
        self._scopes: dict[int, StopScope] = {}
        self._silence: asyncio.TimerHandle | None = None
        self.link = Link(self, self._host.errands)

    def beat(self, seconds: float) -> None:
        """Nodes may run for this long without another beat."""
        self._watchdog.beat(seconds)
        if self._silence:
            self._silence.cancel()
        self._silence = asyncio.get_running_loop().call_later(seconds, _exit, "executor_is_silent")

    def wind_down(self) -> None:
        self._is_winding_down = True

    async def enter(self, run: Run, top: Run, files: dict[str, str]) -> None:
        workflow = await asyncio.to_thread(load_for, run.request, files)
        if run.parent_id:
            message, inputs = revealed([run.request.message, run.request.inputs])
            run = replace(run, request=replace(run.request, message=message, inputs=inputs))
        stack, sessions = AsyncExitStack(), _RemoteSessions(self.link, run.id)
        entering = self._host.enter(run, top, workflow, files, sessions)
        context = await stack.enter_async_context(entering)
        # The executor only names the folders, as in the inputs that it gives a sub-run.
        await context.check_folders(with_files=True)
        await self._host.errands.remove_scratch(context.folders)
        if not run.parent_id and run.workspace and run.workspace.checkout:
            context.folders.last_summary.unlink(missing_ok=True)
            stack.push_async_callback(self._leave_summary, context.folders, run.workspace)
        self._runs[run.id] = _Entered(workflow, StepReceiver(context), stack)

    async def leave(self, run_id: str) -> None:
        await self._runs.pop(run_id).until_left.aclose()

    async def _leave_summary(self, folders: RunFolders, workspace: Workspace) -> None:
        """So that showing the run needs no pod."""
        if not self._is_winding_down:
            with suppress(RuntallyError, OSError):
                summary, _ = await self._host.errands.summarise_changes(
                    folders, workspace, "", False
                )
                folders.last_summary.write_bytes(summary.SerializeToString())

    async def attempt(
        self, number: int, run_id: str, digest: str, order: Order, change: StepChange
    ) -> tuple[Packed, Spending]:
        try:
            step = self._runs[run_id].steps.unpack(change)
            node = self._runs[run_id].workflow.work_nodes.get(order.node_id)
            if node is None or node.digest != digest:
                raise FailedPrecondition(
                    "the pod reads this node otherwise than its executor does; build the pod's "
                    "image on the executor's version of runtally"
                )
        except FailedPrecondition as error:
            return pack_concealed(failure_from(error)), Spending([])

        def tell(news: News) -> None:
            self.link.tell(ExecutorSide.news, number, news)

        scope, outcome = self._scopes.setdefault(number, StopScope()), None
        with Stoppable(scope) as block:
            hosted = self._host.attempt(node, step, order, block, tell)
            outcome = await hosted.run()
        del self._scopes[number]
        outcome, spending = await hosted.finish(outcome)
        return pack_concealed(_with_pods_login_hint(outcome, node)), spending

    def stop(self, number: int, why: Stopped) -> None:
        if scope := self._scopes.get(number):
            scope.stop(why)


def _with_pods_login_hint(outcome: Tried, node: Node) -> Tried:
    """Nobody can log in inside a pod, which gets its keys from a Secret."""
    if not (isinstance(outcome, Failed) and isinstance(node.action, Work) and node.action.provider):
        return outcome
    provider = get_provider(node.action.provider)
    hint = f"set {provider.key_variables[0]} in the Secret that holds your team's provider keys"
    return replace(outcome, error=outcome.error.replace(provider.login_hint, hint))


async def serve_pod(executor: str, data_dir: Path) -> NoReturn:
    """Raises RuntallyError if the executor cannot be reached, or refuses RUNTALLY_TOKEN."""
    pod = PodSide(data_dir)

    def on_sigterm() -> None:
        pod.wind_down()
        pod.link.tell(ExecutorSide.leaving)

    async with open_aio_channel(executor, any_size=True) as channel:
        stream = await _attach(channel, executor)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, on_sigterm)
        try:
            await pod.link.exchange(stream)
        except grpc.RpcError:
            _exit("executor_is_gone")
        _exit("done")


async def _attach(
    channel: grpc.aio.Channel, executor: str
) -> "grpc.aio.StreamStreamCall[bytes, bytes]":
    give_up_at = asyncio.get_running_loop().time() + _CONNECT_SECONDS
    method = f"/{SERVICE}/{METHOD}"
    while True:
        stream: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(method)()
        try:
            await stream.read()  # The executor's greeting, or its refusal.
        except grpc.RpcError as caught:
            error = from_rpc_error(caught)
            if not isinstance(error, Unavailable) or asyncio.get_running_loop().time() > give_up_at:
                raise type(error)(f"cannot attach to the executor at {executor}: {error}") from None
            # A network policy may take a moment to apply to a new pod.
            await asyncio.sleep(0.2)
        else:
            return stream


def _exit(event: str) -> NoReturn:
    """Ending the container ends every process in it, and leaves their files as a crash would."""
    log.info(event)
    os._exit(0)
