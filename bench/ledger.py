"""Times the accounting service through real gRPC, and checks every total that it times.

Each function takes the URL of a database, and returns what it measured by name.
"""

import asyncio
import random
import statistics
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

from sqlalchemy import BigInteger, Column, Connection, LargeBinary, MetaData, Table, Text, func

from accounting_service.app import open_accounting
from accounting_service.rpc.servicer import ROLES
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.accounting.v1.budgets_pb2 import CheckBudgetRequest, SetBudgetRequest
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest
from runtally_api.accounting.v1.usage_pb2 import Totals
from service_kit.channels import open_aio_channel
from service_kit.database import Database
from service_kit.service import Service
from service_kit.serving import serve

# Every response is 40/4, and these models have one list price.
MODELS = ("claude-sonnet-4-6", "claude-sonnet-4-5", "claude-sonnet-4-0")
COST_USD = Decimal("0.00018")
EVENTS_PER_REQUEST = 500
MONTH: dict[str, Any] = {"since": "2026-05-01", "until": "2026-05-31"}
ZONES = ("UTC", "Asia/Kathmandu", "America/Los_Angeles")
# From the 1st to the 31st in all of those zones.
MONTH_SECONDS = (
    int(datetime(2026, 5, 1, 9, tzinfo=UTC).timestamp()),
    int(datetime(2026, 5, 31, 18, tzinfo=UTC).timestamp()),
)


async def record_events(database_url: str, events: int = 44_000) -> dict[str, float]:
    """Events a second in ten-node runs, and for a bare stream into a bare insert of the same."""
    run_ids = [uuid.uuid4().hex for _ in range(events // 22)]
    requests = list(_requests(event for run_id in run_ids for event in _run(run_id, 10)))
    sent = sum(len(request.events) for request in requests)
    async with _ledger(database_url) as ledger:
        await _send(ledger, _requests(_run(uuid.uuid4().hex, 1)))  # Loads the prices.
        before = (await ledger.GetSpend(GetSpendRequest())).total.input_tokens // 40
        cpu_seconds = -time.process_time()
        seconds = await _seconds(_send(ledger, requests))
        cpu_seconds += time.process_time()
        _check((await ledger.GetSpend(GetSpendRequest())).total, before + len(run_ids) * 10)
    async with _bare_ledger(database_url, sent) as bare:
        floor_seconds = await _seconds(_send(bare, requests))
    return {
        "events_per_second": sent / seconds,
        "cpu_microseconds_per_event": cpu_seconds / sent * 10**6,
        "floor_events_per_second": sent / floor_seconds,
        "share_of_floor": floor_seconds / seconds,
    }


async def large_ledger(
    database_url: str, url_for_a_tenth: str, responses: int = 1_000_000
) -> dict[str, float]:
    """Fills a past month with ten-node runs, each node a call of one response. Once a database.

    Gives the slowest spend of any grouping and zone, one run's totals on a tenth of the data and
    on all of it in turns, and a check against a run's budget and a monthly one together.
    """
    runs = responses // 10
    first, last = MONTH_SECONDS
    chance = random.Random(0)
    run_ids = [f"{chance.getrandbits(128):032x}" for _ in range(runs)]

    def history(numbers: range) -> Iterator[Event]:
        for number in numbers:
            seconds = first + (last - first) * number // runs
            yield from _run(run_ids[number], 10, seconds, variant=chance.randrange(1000))

    async def ask_totals(of_ledger: Any, among: int) -> None:
        request = pb.GetRunUsageRequest(run_id=run_ids[chance.randrange(among)])
        _check((await of_ledger.GetRunUsage(request)).usage, 10)

    async with (
        _ledger(database_url, clock=lambda: last * 10**6) as ledger,
        _ledger(url_for_a_tenth) as tenth,
    ):

        async def spend_seconds(by: str, zone: str) -> float:
            async def ask() -> None:
                page = await ledger.GetSpend(GetSpendRequest(by=by, time_zone=zone, **MONTH))
                _check(page.total, runs * 10)
                _require(sum(row.usage.input_tokens for row in page.rows) == runs * 400, page.total)

            return await _median_seconds(ask, 3)

        await _send(tenth, _requests(history(range(runs // 10))))
        await _send(ledger, _requests(history(range(runs))))
        on_all, on_a_tenth = [], []
        for _ in range(301):
            on_all.append(await _seconds(ask_totals(ledger, runs)))
            on_a_tenth.append(await _seconds(ask_totals(tenth, runs // 10)))
        figures = {
            "run_totals_ms": statistics.median(on_all) * 1000,
            "run_totals_ms_on_a_tenth": statistics.median(on_a_tenth) * 1000,
        }
        groupings = ("model", "workflow", "node", "day", "label:team")
        figures["spend_seconds"] = max(
            [await spend_seconds(by, zone) for by in groupings for zone in ZONES]
        )
        figures["check_budget_ms"] = await _check_budget_ms(ledger, run_ids[0])
    return figures


async def chatty_call(database_url: str, reports: int = 1000) -> dict[str, float]:
    """One call whose responses are each reported in a request, and a commit, of their own."""
    about: dict[str, Any] = {"run_id": uuid.uuid4().hex, "invocation": 1, "node_id": "a"}
    payloads: list[dict[str, Any]] = [
        *({"usage_reported": {"responses": [_usage(n, 0)]}} for n in range(reports)),
        {"node_completed": {"all_reported": True}},
    ]
    events = [Event(sequence=n, attempt=1, **about, **each) for n, each in enumerate(payloads, 1)]
    async with _ledger(database_url) as ledger:
        await _send(ledger, _requests(_run(uuid.uuid4().hex, 1)))
        stream = ledger.RecordEvents()
        started = time.perf_counter()
        for event in events:
            await stream.write(pb.RecordEventsRequest(events=[event]))
            await stream.read()
        seconds = time.perf_counter() - started
        await stream.done_writing()
        totals = await ledger.GetRunUsage(pb.GetRunUsageRequest(run_id=about["run_id"]))
        _check(totals.usage, reports)
    return {"ms_per_report": seconds / reports * 1000}


async def _check_budget_ms(ledger: Any, run_id: str) -> float:
    limit: Any = {"max_cost_usd": "1000000"}
    label: Any = {"label_key": "team", "label_value": "team-0", "period": "month"}
    await ledger.SetBudget(SetBudgetRequest(budget=label | {"time_zone": ZONES[1], "limit": limit}))
    request = CheckBudgetRequest(run_id=run_id, labels={"team": "team-0"})
    request.budgets.add(run_id=run_id, limit=limit)

    async def ask() -> None:
        answer = await ledger.CheckBudget(request)
        _require(answer.limited and not answer.reason, answer)

    return await _median_seconds(ask, 101) * 1000


def _usage(response: int, variant: int) -> dict[str, Any]:
    model = MODELS[variant % len(MODELS)]
    return {"model": model, "input_tokens": 40, "output_tokens": 4, "response_id": f"m{response}"}


def _run(run_id: str, nodes: int, seconds: int = 0, variant: int = 0) -> Iterator[Event]:
    """As the executor writes it. There are 20 workflows, each with its own node names."""
    workflow = f"flow-{variant % 20}"
    origin = {"workflow": workflow, "labels": {"team": f"team-{variant // 100}"}}
    payloads: list[dict[str, Any]] = [{"invocation_started": origin}]
    for number in range(nodes):
        node = {"node_id": f"{workflow}-step-{number}", "attempt": 1}
        end = {"output": "done", "responses": [_usage(0, variant + number)], "all_reported": True}
        payloads += [node | {"node_started": {"kind": "call"}}, node | {"node_completed": end}]
    payloads.append({"invocation_ended": {"status": "completed"}})
    at: Any = {"seconds": seconds or int(time.time())}
    for sequence, payload in enumerate(payloads, 1):
        yield Event(run_id=run_id, invocation=1, sequence=sequence, time=at, **payload)


def _requests(events: Iterable[Event]) -> Iterator[pb.RecordEventsRequest]:
    request = pb.RecordEventsRequest()
    for event in events:
        request.events.append(event)
        if len(request.events) == EVENTS_PER_REQUEST:
            yield request
            request = pb.RecordEventsRequest()
    if request.events:
        yield request


async def _send(ledger: Any, requests: Iterable[pb.RecordEventsRequest]) -> None:
    async for response in ledger.RecordEvents(iter(requests)):
        _require(set(response.verdicts) == {pb.VERDICT_STORED}, response.problems)


def _check(totals: Totals, responses: int) -> None:
    found = (totals.input_tokens, totals.output_tokens, Decimal(totals.cost_usd or "NaN"))
    right = (40 * responses, 4 * responses, COST_USD * responses)
    _require(totals.cost_complete and found == right, totals)


def _require(holds: bool, otherwise: object) -> None:
    if not holds:
        raise AssertionError(f"the ledger gave a wrong answer: {otherwise}")


async def _seconds(work: Awaitable[None]) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def _median_seconds(work: Callable[[], Awaitable[None]], times: int) -> float:
    return statistics.median([await _seconds(work()) for _ in range(times)])


@asynccontextmanager
async def _served(service: Service) -> AsyncIterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        async with (
            serve([service], f"unix:{folder}/socket") as address,
            open_aio_channel(address) as channel,
        ):
            yield AccountingServiceStub(channel)


@asynccontextmanager
async def _ledger(database_url: str, **options: Any) -> AsyncIterator[Any]:
    async with (
        open_accounting(database_url, None, **options) as service,
        _served(service) as ledger,
    ):
        yield ledger


@asynccontextmanager
async def _bare_ledger(database_url: str, expected_rows: int) -> AsyncIterator[Any]:
    """The same server and durability, with one plain insert for each request and nothing else."""
    table = Table(
        "bare_events",
        MetaData(),
        Column("run_id", Text, primary_key=True),
        Column("invocation", BigInteger, primary_key=True),
        Column("sequence", BigInteger, primary_key=True),
        Column("body", LargeBinary),
    )

    def insert(connection: Connection, events: Sequence[Event]) -> None:
        rows = [
            {
                "run_id": event.run_id,
                "invocation": event.invocation,
                "sequence": event.sequence,
                "body": event.SerializeToString(),
            }
            for event in events
        ]
        connection.execute(table.insert(), rows)

    async def store(requests: Any, _context: object) -> AsyncIterator[pb.RecordEventsResponse]:
        async for request in requests:
            await database.write(insert, request.events)
            yield pb.RecordEventsResponse(verdicts=[pb.VERDICT_STORED] * len(request.events))

    with closing(Database(database_url)) as database:
        await database.write(table.create)
        servicer = SimpleNamespace(**dict.fromkeys(ROLES, store))
        descriptor = pb.DESCRIPTOR.services_by_name["AccountingService"]
        async with _served(
            Service(descriptor, servicer, ROLES, lambda: asyncio.sleep(0))
        ) as ledger:
            yield ledger
        rows = await database.read(lambda c: c.scalar(func.count().select().select_from(table)))
        _require(rows == expected_rows, f"{rows} rows")
        await database.write(table.drop)
