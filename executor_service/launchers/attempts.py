"""One try of a Work node, where it runs: its processes, files, reports and time limits."""

import asyncio
import itertools
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from executor_service.graph.model import Node, Step, Work
from executor_service.graph.outcomes import Completed, Failed, Stopped, StopReason
from executor_service.graph.text import sendable
from executor_service.launchers.interface import News, Order, Spending, Tried
from executor_service.launchers.run_context import LiveRunContext
from executor_service.processes.programs import has_exited, waits_for_turn
from executor_service.processes.stopping import Stoppable
from executor_service.processes.threads import FILE_THREADS
from executor_service.processes.transcripts import Transcript
from executor_service.processes.trees import end_processes
from executor_service.processes.usage_watch import UsageWatch
from executor_service.processes.watchdog import Watchdog
from runtally_api.accounting.v1.events_pb2 import Usage
from service_kit.errors import FailedPrecondition, RuntallyError
from service_kit.logs import get_logger
from service_kit.masking import mask, mask_excerpt

log = get_logger(__name__)

_TICK_SECONDS = 0.02
# A longer gap between ticks means that this process was suspended. Time limits skip the excess.
_LONGEST_TICK_SECONDS = 0.25
# How long an attempt's end waits for files on a volume that does not answer.
_FILES_SECONDS = 15.0
# However chatty a provider is, an attempt writes usage, and what it is doing, no more often.
_USAGE_SECONDS = 0.05
_ACTIVITY_SECONDS = 1.0
_ACTIVITY_CHARACTERS = 200
_NAME_CHARACTERS = 200
_process_numbers = itertools.count(1)


def failure_from(error: Exception) -> Failed:
    """Call while handling `error`."""
    if isinstance(error, RuntallyError | OSError):
        return Failed(str(error))
    log.exception("unexpected_error")
    return Failed(f"internal error: {error!r}")


class LocalAttempt:
    """Implements `Attempt` and `HostedAttempt`. Other threads queue news, and `tick` tells it."""

    def __init__(
        self,
        node: Node,
        step: Step,
        order: Order,
        block: Stoppable,
        tell: Callable[[News], None],
        watchdog: Watchdog,
        timer: "AttemptTimer",
        is_winding_down: Callable[[], bool],
    ) -> None:
        assert isinstance(node.action, Work) and isinstance(step.run, LiveRunContext)
        self.continues = order.continues
        self.work = node.action
        self.block = block
        self.mark: Mapping[str, str] | None = None
        self._kind = node.kind
        self._step = step
        self._context = step.run
        self._folders = step.run.folders
        self._key = (order.node_id, order.iteration, order.invocation, order.number)
        self._tell = tell
        self._watchdog = watchdog
        self._timer = timer
        self._is_winding_down = is_winding_down
        self._loop = asyncio.get_running_loop()
        self._reports: deque[Usage] = deque()
        self._positions = itertools.count(1)
        self._counts: dict[str, str] = {}
        self._usage_file: UsageWatch | None = None
        self._creating_usage_file = threading.Lock()
        self._transcript: Transcript | None = None
        self._session_id = self._written_session_id = self._activity = ""
        self.sent = self.has_counts = self._short = self._ended = False
        self._finished = self._between_responses = False
        self._running_seconds = self._idle_seconds = 0.0
        self._unwritten_seconds = _ACTIVITY_SECONDS

    @property
    def process_mark(self) -> Mapping[str, str]:
        if self.mark is None:
            self.mark = self._watchdog.mark(str(next(_process_numbers)))
        return self.mark

    @property
    def usage_file(self) -> Path:
        with self._creating_usage_file:
            if self._usage_file is None:
                self._usage_file = UsageWatch(self._folders.usage_file(*self._key), self)
                if self._finished:
                    FILE_THREADS.submit(self._usage_file.finish)
        return self._usage_file.path

    @property
    def scratch_dir(self) -> Path:
        return self._folders.scratch_dir(*self._key)

    @property
    def stopped(self) -> bool:
        return self.block.stopped is not None

    @property
    def is_winding_down(self) -> bool:
        return self._is_winding_down()

    def mark_between_responses(self) -> None:
        self._between_responses = True

    def mark_sent(self) -> None:
        # This may run on a thread. Set `sent` first: once stopped, the attempt may end and read it.
        was_sent, self.sent = self.sent, True
        # In this order: a renewal after a freeze stops the attempt, and then clears `is_overdue`.
        if self._watchdog.is_overdue or self.block.stopped:
            self.sent = was_sent
            raise FailedPrecondition("it was stopped before it began")

    def mark_short(self) -> None:
        self.sent = self._short = True

    def set_session(self, session_id: str) -> None:
        self._session_id = sendable(session_id[:_NAME_CHARACTERS])

    def report(self, usage: Usage) -> None:
        self.sent = True
        if not usage.response_id:
            usage.response_id = f"report {next(self._positions)}"
        if usage.input_tokens > 0:
            self.has_counts = True
        self._reports.append(usage)
        if self._ended:
            # A function that could not be stopped, or a background job, goes on spending.
            with suppress(RuntimeError):  # The event loop is closed.
                self._loop.call_soon_threadsafe(self._write_late_reports)

    def progress(self, activity: str = "") -> None:
        self._idle_seconds = 0.0
        if activity:
            self._activity = activity[:_ACTIVITY_CHARACTERS]

    def log(self, text: str) -> None:
        if self._transcript is None and not self._finished:
            names = ("node_id", "iteration", "invocation", "attempt")
            heading: dict[str, str | int] = dict(zip(names, self._key, strict=True))
            self._transcript = Transcript(lambda: self._folders.attempts, heading)
        if self._transcript:
            self._transcript.write(text)

    def tick(self, seconds: float) -> None:
        """Write what is new, and stop the attempt if it has passed a limit."""
        self._unwritten_seconds += seconds
        if self._reports or self._session_id != self._written_session_id:
            if self._unwritten_seconds >= _USAGE_SECONDS:
                self._write_news()
        elif self._activity and self._unwritten_seconds >= _ACTIVITY_SECONDS:
            self._write_news()
        if not (self.mark and waits_for_turn(self.mark)):
            self._running_seconds += seconds
            self._idle_seconds += seconds
        if (why := self._passed_limit()) and not (self.mark and has_exited(self.mark)):
            self.block.stop(why)

    async def run(self) -> Tried:
        try:
            if self._kind != "call":
                await self._context.check_folders(with_files=self._kind == "script")
            if self.block.stopped:
                return self.block.stopped
            self._timer.add(self)
            return await self.work.run(self._step, self)
        except Exception as error:
            if self.sent and self.work.provider:
                self.mark_short()
            return failure_from(error)
        finally:
            self._timer.discard(self)

    async def finish(self, outcome: Tried | None) -> tuple[Tried, Spending]:
        if self.block.stopped and not self._outlives_stop(outcome):
            outcome = self.block.stopped
            if self.mark:
                await end_processes(self.mark)
        assert outcome is not None
        outcome = await self._close_files(outcome)
        self._ended = True
        if self._short and not (self.work.provider or self._reports or self._counts):
            # Accounting takes a script with no report at all to have spent nothing.
            self._reports.append(Usage(response_id="unreported"))
        is_cut = isinstance(outcome, Stopped) and not self._between_responses
        all_reported = not (self._short or is_cut)
        reports = self._take_reports()
        return outcome, Spending(
            reports, self._session_id, self.sent, all_reported, self.has_counts
        )

    def _outlives_stop(self, outcome: Tried | None) -> bool:
        """An answer that was paid for in full is kept, unless a check has made it pointless."""
        if not isinstance(outcome, Completed):
            return False
        stop = self.block.stopped
        superseded = stop is not None and stop.reason is StopReason.SUPERSEDED
        return not self.block.interrupted or (bool(self.work.provider) and not superseded)

    async def _close_files(self, outcome: Tried) -> Tried:
        self._finished = True
        writing = self._transcript and self._transcript.close()
        reading = self._usage_file and FILE_THREADS.submit(self._usage_file.finish)
        if jobs := [asyncio.wrap_future(job) for job in (writing, reading) if job]:
            await asyncio.wait(jobs, timeout=_FILES_SECONDS)
        if reading and (not reading.done() or reading.exception()):
            self.mark_short()
        if self._usage_file and self._usage_file.error:
            return Failed(self._usage_file.error)
        if isinstance(outcome, Failed):
            return replace(outcome, error=mask(outcome.error))
        return outcome

    def _passed_limit(self) -> Stopped | None:
        limit, idle_limit = self.work.timeout_ms, self.work.idle_timeout_ms
        if self._usage_file and self._usage_file.error:
            # This only ends its processes. `finish` makes it a failure.
            return Stopped(StopReason.TIMEOUT, self._usage_file.error)
        if limit and self._running_seconds * 1000 >= limit:
            return Stopped(StopReason.TIMEOUT, f"timed out after {limit:.0f} ms")
        if idle_limit and not self._reports and self._idle_seconds * 1000 >= idle_limit:
            return Stopped(StopReason.IDLE_TIMEOUT, f"made no progress for {idle_limit:.0f} ms")
        return None

    def _take_reports(self) -> list[Usage]:
        latest: dict[str, Usage] = {}
        while self._reports:
            usage = self._reports.popleft()
            if len(usage.model) > _NAME_CHARACTERS:
                usage.model = usage.model[:_NAME_CHARACTERS]
            latest[usage.response_id] = usage
        return list(latest.values())

    def _write_late_reports(self) -> None:
        # Views take an activity after the end to announce a retry.
        self._activity = ""
        if self._reports:
            self._write_news()

    def _write_news(self) -> None:
        responses = self._take_reports()
        self._unwritten_seconds = 0.0
        for usage in responses:
            counts = f"{usage.input_tokens}/{usage.output_tokens}"
            if self._counts.get(usage.response_id) != counts:
                self._counts[usage.response_id] = counts
                self._idle_seconds = 0.0
        activity, self._activity = sendable(mask_excerpt(self._activity)), ""
        self._written_session_id = self._session_id
        self._tell(News(responses, self._session_id, activity))


class AttemptTimer:
    """One timer serves all attempts, so that a quick one costs no timer and no extra commit."""

    def __init__(self) -> None:
        # When each was added, or last had its tick.
        self._ticked_at: dict[LocalAttempt, float] = {}
        self._scheduled = False

    def add(self, attempt: LocalAttempt) -> None:
        self._ticked_at[attempt] = asyncio.get_running_loop().time()
        self._schedule()

    def discard(self, attempt: LocalAttempt) -> None:
        self._ticked_at.pop(attempt, None)

    def _schedule(self) -> None:
        if self._ticked_at and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._scheduled = False
        self._schedule()
        now = asyncio.get_running_loop().time()
        for attempt, before in self._ticked_at.items():
            self._ticked_at[attempt] = now
            attempt.tick(min(now - before, _LONGEST_TICK_SECONDS))
