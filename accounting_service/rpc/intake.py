"""RecordEvents. Requests that arrive while a commit is under way share the next one."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from itertools import chain

from accounting_service.ledger.entries import ABSURD_TIME, Entry, admit, left_out, models_in
from accounting_service.ledger.money import DOLLAR
from accounting_service.ledger.reports import LEFT_OUT_WHOLE
from accounting_service.ledger.sums import Sum
from accounting_service.prices.source import PriceSource
from accounting_service.store.recording import record
from runtally_api.accounting.v1 import accounting_pb2 as pb
from service_kit import metrics
from service_kit.batching import Batcher
from service_kit.callers import Caller
from service_kit.crash_points import crash_point
from service_kit.database import Database
from service_kit.errors import InvalidArgument, PermissionDenied
from service_kit.logs import get_logger

# How many requests of one stream may wait for their commit before it is pushed back.
MAX_UNACKNOWLEDGED = 16
EVENTS_PER_COMMIT = 2000
MAX_PROBLEMS = 1000

_REFUSALS = {
    pb.VERDICT_CONFLICT: "another event is stored with this run_id, invocation and sequence",
    pb.VERDICT_INVALID: "this run or session, or its parent, belongs to another user or team",
}

TOKENS = metrics.Counter("runtally_tokens_total", "Tokens recorded.", ["model", "leg"])
COST = metrics.Counter("runtally_cost_usd_total", "List-price cost recorded.", ["model"])
REJECTED = metrics.Counter("runtally_usage_rejected_total", "Usage reports left out as invalid.")
EVENTS = metrics.Counter("runtally_events_total", "Events offered.", ["verdict"])

log = get_logger(__name__)

_Answer = asyncio.Future[pb.RecordEventsResponse]


@dataclass(slots=True)
class _Batch:
    entries: list[Entry]
    # Why each event that is not among the entries was refused, by its position in the request.
    refused: dict[int, str]


class Intake:
    def __init__(self, database: Database, prices: PriceSource, clock: Callable[[], int]) -> None:
        self._database = database
        self._prices = prices
        self._clock = clock
        self._requests = Batcher(self._commit, EVENTS_PER_COMMIT, lambda each: len(each.entries))

    async def answer(
        self, requests: AsyncIterator[pb.RecordEventsRequest], caller: Caller
    ) -> AsyncIterator[pb.RecordEventsResponse]:
        submitted: asyncio.Queue[_Answer | Exception | None] = asyncio.Queue(MAX_UNACKNOWLEDGED)

        async def read_ahead() -> None:
            try:
                async for request in requests:
                    await submitted.put(self.submit(request, caller))
            except Exception as error:
                await submitted.put(error)
            else:
                await submitted.put(None)

        reader = asyncio.create_task(read_ahead())
        try:
            while pending := await submitted.get():
                if isinstance(pending, Exception):
                    raise pending
                answer = await pending
                crash_point("accounting_before_ack")
                yield answer
                crash_point("accounting_after_ack")
        finally:
            reader.cancel()
            # The sender has gone. Its events are still stored, but nobody wants the answers.
            while not submitted.empty():
                if isinstance(unread := submitted.get_nowait(), asyncio.Future):
                    unread.cancel()

    async def finish(self) -> None:
        await self._requests.finish()

    def submit(self, request: pb.RecordEventsRequest, caller: Caller) -> _Answer:
        """The answer comes after the commit."""
        if caller.labels:
            _sign(request, caller)
        batch = _Batch([], {})
        arrival = self._clock()
        for index, event in enumerate(request.events[:]):
            try:
                batch.entries.append(admit(event, arrival))
            except InvalidArgument as error:
                batch.refused[index] = str(error)
        return self._requests.submit(batch)

    async def _commit(self, batches: list[_Batch]) -> list[pb.RecordEventsResponse]:
        entries = [entry for batch in batches for entry in batch.entries]
        verdicts: list[pb.Verdict.ValueType] = []
        if entries:
            prices = await self._prices.ready_for(chain.from_iterable(map(models_in, entries)))
            verdicts, by_model = await self._database.write(record, entries, prices)
            crash_point("accounting_after_commit")
            _count_usage(by_model)
        answers, done = [], 0
        for batch in batches:
            answers.append(_answer(batch, verdicts[done : done + len(batch.entries)]))
            done += len(batch.entries)
        return answers


def _sign(request: pb.RecordEventsRequest, caller: Caller) -> None:
    if request.from_executor:
        # Ending the stream leaves the events with the executor until its token is put right.
        raise PermissionDenied(
            "an executor passes on the users and teams of its runs, so its own token for "
            "accounting must have no user= or team="
        )
    for event in request.events:
        event.sender.user, event.sender.team = caller.grant.user, caller.grant.team


def _answer(batch: _Batch, verdicts: list[pb.Verdict.ValueType]) -> pb.RecordEventsResponse:
    problems = list(batch.refused.items())
    indexes = [i for i in range(len(verdicts) + len(problems)) if i not in batch.refused]
    all_verdicts = [pb.VERDICT_INVALID] * (len(verdicts) + len(problems))
    for index, entry, verdict in zip(indexes, batch.entries, verdicts, strict=True):
        all_verdicts[index] = verdict
        if verdict in _REFUSALS:
            problems.append((index, _REFUSALS[verdict]))
        elif (entry.reports or entry.absurd_time) and verdict == pb.VERDICT_STORED:
            for message in left_out(entry):
                problems.append((index, message))
                _warn(entry, message)
    if batch.refused:
        log.warning("events_refused", count=len(batch.refused), first_reason=problems[0][1])
    if metrics.enabled():
        for verdict, events in Counter(all_verdicts).items():
            EVENTS.inc(events, verdict=pb.Verdict.Name(verdict).removeprefix("VERDICT_").lower())
    response = pb.RecordEventsResponse(verdicts=all_verdicts)
    for index, message in sorted(problems)[:MAX_PROBLEMS]:
        response.problems.add(index=index, message=message)
    return response


def _warn(entry: Entry, reason: str) -> None:
    log.warning(
        "time_left_out" if reason is ABSURD_TIME else "usage_left_out",
        run_id=entry.run_id,
        node_id=entry.node_id,
        invocation=entry.invocation,
        sequence=entry.sequence,
        reason=reason,
    )
    if reason.startswith(LEFT_OUT_WHOLE):
        REJECTED.inc()


def _count_usage(by_model: dict[str, Sum]) -> None:
    if not metrics.enabled():
        return
    for model, change in by_model.items():
        for leg in ("input", "output", "cache_read", "cache_write", "reasoning"):
            # A counter cannot go down, as the ledger does when a later report says less.
            if (tokens := getattr(change, leg)) > 0:
                TOKENS.inc(tokens, model=model, leg=leg)
        if change.cost > 0:
            COST.inc(change.cost / DOLLAR, model=model)
