"""What happened in a run and its sub-runs, attempt by attempt."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runtally.reports.gather import gather_events, pages
from runtally.reports.run_times import seconds
from runtally.reports.run_view import STOP_REASONS, STOPPED_STATES, RunView
from runtally_api.accounting.v1.accounting_pb2 import ListRecordedRunsRequest, RecordedRun
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.statuses import rpc_errors

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub

_ENDS = ("node_completed", "node_failed", "node_stopped")
_READS_AT_ONCE = 8
_MOST_OF_A_SORT = 20


@dataclass(slots=True)
class Attempt:
    node_id: str
    iteration: str
    invocation: int
    number: int
    kind: str
    start: float
    end: float
    state: str
    # Why it failed or was stopped.
    reason: str = ""


@dataclass
class History:
    events: list[Event]
    # The time of reading, if the run was running then.
    now: float | None = None
    sub_runs: list[tuple[RecordedRun, History]] = field(default_factory=list)

    def spans(self) -> dict[int, tuple[float, float]]:
        """When each invocation began and ended. One that is running lasts until now."""
        times: dict[int, list[float]] = {}
        for event in self.events:
            times.setdefault(event.invocation, []).append(seconds(event.time))
        if times and self.now and not self.events[-1].HasField("invocation_ended"):
            times[max(times)].append(self.now)
        return {number: (min(each), max(each)) for number, each in times.items()}

    def attempts(self, live_invocation: int) -> list[Attempt]:
        spans = self.spans()
        attempts: list[Attempt] = []
        unended: dict[tuple[str, str, int], Attempt] = {}
        counts: Counter[tuple[str, str, int]] = Counter()
        for event in self.events:
            payload = event.WhichOneof("payload")
            if payload != "node_started" and payload not in _ENDS:
                continue
            key = event.node_id, event.iteration, event.invocation
            if payload == "node_started" or key not in unended:
                counts[key] += 1
                started = event.node_started
                interrupted = "paused" if started.spends_nothing else "uncertain"
                unended[key] = Attempt(
                    *key,
                    event.attempt or counts[key],
                    started.kind,
                    seconds(event.time),
                    spans[event.invocation][1],
                    "running" if event.invocation == live_invocation else interrupted,
                )
                attempts.append(unended[key])
            if payload in _ENDS:
                attempt = unended.pop(key)
                attempt.end = max(attempt.start, seconds(event.time))
                attempt.state, attempt.reason = _ending(event)
        return attempts


def _ending(event: Event) -> tuple[str, str]:
    if event.HasField("node_completed"):
        return "completed", ""
    if event.HasField("node_failed"):
        return "failed", event.node_failed.error
    stop = event.node_stopped
    reason = stop.detail or STOP_REASONS.get(stop.reason, "")
    return STOPPED_STATES.get(stop.reason, "uncertain"), reason


async def gather_history(
    accounting: AccountingServiceAsyncStub, view: RunView, *, every_sub_run: bool = False
) -> History:
    """Of a large fan-out, only the sub-runs that stand out get their events, unless all must."""
    now = time.time() if view.status == "running" else None
    turns = asyncio.Semaphore(_READS_AT_ONCE)
    # Recorded runs may name each other as parents.
    seen = {view.run.run_id}

    async def read(run_id: str) -> History:
        request = ListRecordedRunsRequest(
            parent_run_id=run_id, include_sub_runs=True, page_size=1000
        )
        async with turns:
            with rpc_errors():
                events, listed = await asyncio.gather(
                    gather_events(accounting, run_id), pages(accounting.ListRecordedRuns, request)
                )
        runs = [run for page in listed for run in page.runs if run.run_id not in seen][::-1]
        seen.update(run.run_id for run in runs)
        chosen = [run.run_id for run in runs] if every_sub_run else _standing_out(runs, view)
        histories = dict(zip(chosen, await asyncio.gather(*map(read, chosen)), strict=True))
        unread = History([], now)
        return History(events, now, [(run, histories.get(run.run_id, unread)) for run in runs])

    return await read(view.run.run_id)


def _standing_out(runs: Sequence[RecordedRun], view: RunView) -> list[str]:
    """Some that did not complete, and those with the dearest calls."""
    if len(runs) <= 2 * _MOST_OF_A_SORT:
        return [run.run_id for run in runs]
    dearest_call: dict[str, float] = {}
    for call in view.calls:
        cost = float(call.usage.cost_usd or 0)
        dearest_call[call.run_id] = max(cost, dearest_call.get(call.run_id, 0))
    dearest = sorted(runs, key=lambda run: -dearest_call.get(run.run_id, 0))
    unfinished = [run for run in dearest if run.status != "completed"]
    return list({run.run_id for run in [*unfinished[:_MOST_OF_A_SORT], *dearest[:_MOST_OF_A_SORT]]})
