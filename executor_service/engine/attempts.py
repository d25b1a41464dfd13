"""One try of a Work node: its usage on the way to the journal, its time limits and its end."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from executor_service.engine.folders import RunFolders
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.stopping import Stoppable
from executor_service.engine.transcripts import Transcript
from executor_service.engine.usage_file import UsageFile
from executor_service.graph.model import Work
from executor_service.graph.outcomes import Completed, Failed, Stopped, StopReason
from executor_service.graph.text import sendable
from executor_service.processes.watchdog import Watchdog
from runtally_api.accounting.v1.events_pb2 import Usage

_SWEEP_SECONDS = 0.02
# However chatty a provider is, an attempt writes usage, and what it is doing, no more often.
_USAGE_SECONDS = 0.05
_ACTIVITY_SECONDS = 1.0
_ACTIVITY_CHARACTERS = 200
_NAME_CHARACTERS = 200
_process_numbers = itertools.count(1)


class LiveAttempt:
    """Implements `Attempt`. Other threads only queue things here; the sweeper writes them."""

    def __init__(
        self,
        events: NodeEvents,
        work: Work,
        block: Stoppable,
        folders: RunFolders,
        watchdog: Watchdog,
        on_usage: Callable[[], None],
    ) -> None:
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
        self._usage_file: UsageFile | None = None
        self._transcript: Transcript | None = None
        self._session_id = self._written_session_id = self._activity = ""
        self.sent = self.has_counts = self._short = self._ended = False
        self._started_at = self._active_at = self._written_at = 0.0

    @property
    def process_mark(self) -> Mapping[str, str]:
        if self.mark is None:
            self.mark = self._watchdog.mark(str(next(_process_numbers)))
        return self.mark

    @property
    def usage_file(self) -> Path:
        if self._usage_file is None:
            events = self.events
            key = (events.node_id, events.iteration, events.invocation, self.number)
            self._usage_file = UsageFile(self._folders.usage_file(*key))
        return self._usage_file.path

    @property
    def stopped(self) -> bool:
        return self.block.stopped is not None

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
            # A function that could not be stopped goes on spending.
            with suppress(RuntimeError):  # The event loop is closed.
                self._loop.call_soon_threadsafe(self._write_news)

    def progress(self, activity: str = "") -> None:
        self._active_at = time.monotonic()
        if activity:
            self._activity = activity[:_ACTIVITY_CHARACTERS]

    def log(self, text: str) -> None:
        if self._transcript is None and not self._ended:
            heading: dict[str, str | int] = {
                "node_id": self.events.node_id,
                "iteration": self.events.iteration,
                "invocation": self.events.invocation,
                "attempt": self.number,
            }
            self._transcript = Transcript(self._folders, heading)
        if self._transcript:
            self._transcript.write(text)

    def start_clock(self) -> None:
        self._started_at = self._active_at = time.monotonic()

    def sweep(self, now: float) -> None:
        """Write what is new, and stop the attempt if a time limit has passed."""
        if self._usage_file:
            self._read_reports(self._usage_file.read_some())
        quiet_for = now - self._written_at
        if self._reports or self._session_id != self._written_session_id:
            if quiet_for >= _USAGE_SECONDS:
                self._write_news()
        elif self._activity and quiet_for >= _ACTIVITY_SECONDS:
            self._write_news()
        limit, idle_limit = self.work.timeout_ms, self.work.idle_timeout_ms
        if limit and (now - self._started_at) * 1000 >= limit:
            self.block.stop(Stopped(StopReason.TIMEOUT, f"timed out after {limit:.0f} ms"))
        elif idle_limit and not self._reports and (now - self._active_at) * 1000 >= idle_limit:
            detail = f"made no progress for {idle_limit:.0f} ms"
            self.block.stop(Stopped(StopReason.IDLE_TIMEOUT, detail))

    def end(self, outcome: Completed | Failed | Stopped, fingerprint: str) -> None:
        self._ended = True
        if self._usage_file:
            self._read_reports(self._usage_file.read_rest(), check=self._usage_file)
        if self._short and not (self.work.provider or self._reports or self._counts):
            # Accounting takes a script with no report at all to have spent nothing.
            self._reports.append(Usage(response_id="unreported"))
        if self._transcript:
            self._transcript.close()
        self.events.record_end(
            outcome,
            fingerprint,
            sent=self.sent,
            responses=self._take_reports(),
            all_reported=not self._short,
            session_id=self._session_id,
        )

    def _read_reports(self, reports: Iterable[Usage], check: UsageFile | None = None) -> None:
        try:
            self._reports.extend(reports)
            self._short |= check is not None and check.was_overwritten()
        except OSError:
            self._short = True

    def _take_reports(self) -> list[Usage]:
        latest: dict[str, Usage] = {}
        while self._reports:
            usage = self._reports.popleft()
            if len(usage.model) > _NAME_CHARACTERS:
                usage.model = usage.model[:_NAME_CHARACTERS]
            latest[usage.response_id] = usage
        return list(latest.values())

    def _write_news(self) -> None:
        responses = self._take_reports()
        self._written_at = time.monotonic()
        for usage in responses:
            counts = f"{usage.input_tokens}/{usage.output_tokens}"
            if self._counts.get(usage.response_id) != counts:
                self._counts[usage.response_id] = counts
                self._active_at = self._written_at
        activity, self._activity = sendable(self._activity), ""
        self._written_session_id = self._session_id
        self.events.record_usage(self.number, responses, self._session_id, activity)
        if responses:
            self._on_usage()


class AttemptTimer:
    """One timer serves all attempts, so that a quick one costs no timer and no extra commit."""

    def __init__(self) -> None:
        self._attempts: set[LiveAttempt] = set()
        self._scheduled = False

    def add(self, attempt: LiveAttempt) -> None:
        attempt.start_clock()
        self._attempts.add(attempt)
        self._schedule()

    def discard(self, attempt: LiveAttempt) -> None:
        self._attempts.discard(attempt)

    def _schedule(self) -> None:
        if self._attempts and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._scheduled = False
        self._schedule()
        now = time.monotonic()
        for attempt in self._attempts:
            attempt.sweep(now)
