"""One try of a Work node: its usage on the way to the journal, its time limits and its end."""

import asyncio
import itertools
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from executor_service.engine.folders import RunFolders
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.stopping import Stoppable
from executor_service.graph.model import Continuation, Work
from executor_service.graph.outcomes import Completed, Failed, Stopped, StopReason
from executor_service.graph.recovery import AttemptNote
from executor_service.graph.text import sendable
from executor_service.processes.programs import has_exited, waits_for_turn
from executor_service.processes.threads import FILE_THREADS
from executor_service.processes.transcripts import Transcript
from executor_service.processes.usage_watch import UsageWatch
from executor_service.processes.watchdog import Watchdog
from runtally_api.accounting.v1.events_pb2 import Usage
from service_kit.masking import mask, mask_excerpt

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


class LiveAttempt:
    """Implements `Attempt`. Other threads only queue things here; `tick` writes them."""

    def __init__(
        self,
        events: NodeEvents,
        work: Work,
        block: Stoppable,
        folders: RunFolders,
        watchdog: Watchdog,
        on_usage: Callable[[], None],
        continues: Continuation | None = None,
        is_winding_down: Callable[[], bool] = bool,
    ) -> None:
        self.continues = continues
        self._is_winding_down = is_winding_down
        self.events = events
        self.work = work
        self.block = block
        self.number = events.attempt
        self.mark: Mapping[str, str] | None = None
        self._folders = folders
        self._watchdog = watchdog
        self._on_usage = on_usage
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
                events = self.events
                key = (events.node_id, events.iteration, events.invocation, self.number)
                self._usage_file = UsageWatch(self._folders.usage_file(*key), self)
                if self._finished:
                    FILE_THREADS.submit(self._usage_file.finish)
        return self._usage_file.path

    @property
    def scratch_dir(self) -> Path:
        events = self.events
        key = (events.node_id, events.iteration, events.invocation, self.number)
        return self._folders.scratch_dir(*key)

    @property
    def stopped(self) -> bool:
        return self.block.stopped is not None

    @property
    def is_winding_down(self) -> bool:
        return self._is_winding_down()

    @property
    def session_id(self) -> str:
        return self._session_id or (self.continues.session_id if self.continues else "")

    def mark_between_responses(self) -> None:
        self._between_responses = True

    def mark_sent(self) -> None:
        self.sent = True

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
            heading: dict[str, str | int] = {
                "node_id": self.events.node_id,
                "iteration": self.events.iteration,
                "invocation": self.events.invocation,
                "attempt": self.number,
            }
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

    async def finish(self, outcome: Completed | Failed | Stopped) -> Completed | Failed | Stopped:
        """Call before `end`. Waits for the attempt's files, and returns the outcome that stands."""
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

    def end(self, outcome: Completed | Failed | Stopped, note: AttemptNote) -> None:
        self._ended = True
        if self._short and not (self.work.provider or self._reports or self._counts):
            # Accounting takes a script with no report at all to have spent nothing.
            self._reports.append(Usage(response_id="unreported"))
        is_stop = isinstance(outcome, Stopped)
        self.events.record_end(
            outcome,
            note,
            sent=self.sent,
            responses=self._take_reports(),
            all_reported=not self._short and (self._between_responses or not is_stop),
            session_id=self._session_id,
        )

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
        self.events.record_usage(self.number, responses, self._session_id, activity)
        if responses:
            self._on_usage()


class AttemptTimer:
    """One timer serves all attempts, so that a quick one costs no timer and no extra commit."""

    def __init__(self) -> None:
        # When each was added, or last had its tick.
        self._ticked_at: dict[LiveAttempt, float] = {}
        self._scheduled = False

    def add(self, attempt: LiveAttempt) -> None:
        self._ticked_at[attempt] = asyncio.get_running_loop().time()
        self._schedule()

    def discard(self, attempt: LiveAttempt) -> None:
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
