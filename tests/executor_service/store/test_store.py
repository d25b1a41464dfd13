"""One suite for SQLite and PostgreSQL."""

import asyncio
import threading
import time
from contextlib import closing
from unittest.mock import Mock

import psycopg
import pytest
from msgspec.structs import asdict, astuple, replace

from executor_service.app import SCHEMA
from executor_service.delivery.journal import Appender, Journal
from executor_service.delivery.patience import Outage
from executor_service.delivery.run_writer import Change, RunWriter
from executor_service.lifecycle.happenings import Claimed, HolderLost
from executor_service.lifecycle.run import Fork, Request, Run, Status
from executor_service.lifecycle.table import advance
from executor_service.rpc.action_list import list_actions
from executor_service.rpc.feed import Feed
from executor_service.store import actions, files, leases, outbox, retention, runs, signals
from executor_service.store.outbox import APPEND, EventBatch, OutboxTable
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.executor.v1.executor_pb2 import ListActionsRequest
from service_kit.database import Database
from service_kit.errors import InvalidArgument, NotFound, Unavailable
from service_kit.migrations import ensure_schema
from tests.support.schemas import assert_migrations_give_schema
from tests.support.waiting import eventually


@pytest.fixture
async def database(database_url):
    opened = Database(database_url)
    await ensure_schema(opened, SCHEMA)
    yield opened
    opened.close()


async def write(database, change):
    writer = RunWriter(database, Mock())
    try:
        return await writer.write(change)
    finally:
        await writer.close()


def claimed(run, holder, now):
    if run.status is Status.RUNNING:
        run, _ = advance(run, HolderLost(), now)
    return advance(run, Claimed(holder, run.invocation + 1), now)[0]


def creation(run_id, holder="one", now=1.0, workflow="w", files=None, **fields):
    request = Request("w", message="NUL \0 and é")
    run = Run(
        id=run_id,
        root_id=run_id,
        workflow=workflow,
        files_digest="",
        request=request,
        created_at=now,
        updated_at=now,
        queued_at=now,
        **fields,
    )
    run = claimed(run, holder, now) if holder else run
    return Change(None, run, files)


def create(database, *arguments, **fields):
    return write(database, creation(*arguments, **fields))


def take_over(database, run, holder="two"):
    return write(database, Change(run, claimed(run, holder, 2.0)))


def batch(invocation, last_sequence, run_id="a1"):
    return EventBatch(run_id, invocation, last_sequence, 1.0, b"events")


async def append(database, last_sequence, needs_lease=True):
    row = dict(asdict(batch(1, last_sequence)), needs_run=needs_lease)
    return await database.commit([APPEND.of([row])]) == [[("a1", 1, last_sequence)]]


def acknowledge(database, *keys):
    return OutboxTable(database).remove([batch(number, last) for number, last in keys])


async def waiting(database):
    pages = OutboxTable(database).stored(None, 1e18)
    return [astuple(each)[:3] async for page in pages for each in page]


async def listed_actions(database):
    response = await list_actions(database, ListActionsRequest(), "", None)
    return [(action.kind, action.user) for action in response.actions]


async def test_migrating_gives_the_declared_schema(database_url):
    await assert_migrations_give_schema(database_url, SCHEMA)


async def test_a_run_is_read_back_whole_and_found_by_prefix(database):
    first, second = await create(database, "ab1"), await create(database, "ab2")
    assert await database.read(runs.find, "ab1") == first
    assert await database.read(runs.last, "", "someone", None) == second
    with pytest.raises(InvalidArgument, match="several"):
        await database.read(runs.find, "ab")
    for name in ("c", "%", "\0"):
        with pytest.raises(NotFound):
            await database.read(runs.find, name)


async def test_of_simultaneous_claims_one_wins(database):
    run = await create(database, "a1")
    claims = await asyncio.gather(*[take_over(database, run, f"h{n}") for n in range(5)])
    assert [claim.invocation for claim in claims if claim] == [2]
    assert await waiting(database) == [("a1", 1, 1), ("a1", 2, 1)]


async def test_a_former_holder_can_write_usage_but_no_outcome_or_status(database):
    run = await create(database, "a1")
    assert await append(database, 2)
    await take_over(database, run)
    assert not await append(database, 3)
    assert await append(database, 3, needs_lease=False)
    ended = replace(run, status=Status.COMPLETED, holder=None)
    assert await write(database, Change(run, ended)) is None


async def test_no_outcome_is_written_once_the_run_has_ended(database):
    run = await create(database, "a1")
    ended = replace(run, status=Status.CANCELLED, holder=None)
    assert await write(database, Change(run, ended))
    assert not await append(database, 2)
    assert await append(database, 2, needs_lease=False)


async def test_a_commit_made_again_after_a_takeover_still_stands(database):
    run = await create(database, "a1")
    await append(database, 2)
    await take_over(database, run)
    assert await append(database, 2)
    await acknowledge(database, (1, 2))
    assert await append(database, 2)


@pytest.mark.parametrize("run_ids", [["a1"], ["a1", "b1"]])
@pytest.mark.parametrize("answer_is_lost", [False, True])
async def test_a_journal_stores_each_event_once_until_it_is_fenced(
    database, monkeypatch, run_ids, answer_is_lost
):
    held = [await create(database, run_id) for run_id in run_ids]
    appender, commit = Appender(database, Mock(), Outage("it")), database.commit
    journals = [Journal(appender, run.id, 1, Mock()) for run in held]

    async def lose_the_answer(statements):
        monkeypatch.setattr(database, "commit", commit)
        await commit(statements)
        raise Unavailable("the connection was cut")

    async def start_a_node_in_each():
        for journal in journals:
            journal.add(Event(node_id="n", node_started={}))
        await asyncio.gather(*[journal.commit() for journal in journals])

    if answer_is_lost:
        monkeypatch.setattr(database, "commit", lose_the_answer)
    await start_a_node_in_each()
    await take_over(database, held[0])
    await start_a_node_in_each()
    await appender.close()

    assert [journal.holds_run for journal in journals] == [run_id == "b1" for run_id in run_ids]
    stored = [("a1", 1, 1), ("a1", 1, 2), ("a1", 2, 1), ("b1", 1, 1), ("b1", 1, 2), ("b1", 1, 3)]
    assert await waiting(database) == [key for key in stored if key[0] in run_ids]


async def test_a_commit_locks_runs_in_the_order_of_a_change_of_status(postgres_url):
    lock = "SELECT 1 FROM executor_runs WHERE id = %s FOR UPDATE NOWAIT"
    blocked = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    with closing(Database(postgres_url)) as database:
        await ensure_schema(database, SCHEMA)
        held = [await create(database, run_id) for run_id in ("b1", "a1")]
        appender = Appender(database, Mock(), Outage("it"))
        with psycopg.connect(postgres_url) as writer:
            writer.execute(lock, ["a1"])
            journals = [Journal(appender, run.id, 1, Mock()) for run in held]
            for journal in journals:
                journal.add(Event(node_id="n", node_started={}))
            await eventually(lambda: writer.execute(blocked).fetchone())
            writer.execute(lock, ["b1"])
        await journals[0].commit()
        assert [journal.last_sequence for journal in journals] == [2, 2]
        await appender.close()


async def test_a_cancel_that_waits_for_a_lock_holds_up_no_other_runs_start_or_end(postgres_url):
    blocked = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    with closing(Database(postgres_url)) as database:
        await ensure_schema(database, SCHEMA)
        writer, theirs = RunWriter(database, Mock()), await create(database, "a1", holder="two")
        action = actions.Action(2.0, "cancel", "ann", "", "a1", "")
        with psycopg.connect(postgres_url) as frozen:
            frozen.execute("SELECT 1 FROM executor_runs FOR UPDATE")
            cancel = writer.write(
                Change(theirs, replace(theirs, cancel_requested=True), None, action)
            )
            await eventually(lambda: frozen.execute(blocked).fetchone())
            ours = await writer.write(creation("b1"))
            assert await writer.write(Change(ours, replace(ours, status=Status.COMPLETED)))
            assert not cancel.done()
        assert (await cancel).cancel_requested
        await writer.close()


async def test_only_acknowledged_batches_leave_the_outbox(database):
    await create(database, "a1")
    for last in (3, 5, 9):
        await append(database, last)
    await acknowledge(database, (1, 5), (1, 3))
    assert await waiting(database) == [("a1", 1, 1), ("a1", 1, 9)]
    await acknowledge(database, (1, 9))
    await acknowledge(database, (1, 1))
    (expected,) = await database.read(outbox.expected_events, ["a1"])
    assert expected.last_sequence == 9


async def test_an_event_that_was_set_aside_is_still_expected(database):
    await create(database, "a1")
    refused = [(Event(run_id="a1", invocation=1, sequence=1), "conflict")]
    await OutboxTable(database).set_aside(refused)
    (expected,) = await database.read(outbox.expected_events, ["a1"])
    assert expected.last_sequence == 2


async def test_queued_runs_and_those_of_lost_holders_are_claimable_oldest_first(database):
    await database.write(leases.renew, database, "alive", 600)
    await database.write(leases.renew, database, "expired", -1)
    await create(database, "a1", holder=None, now=3.0)
    await create(database, "a2", holder="alive")
    await create(database, "a3", holder="expired", now=2.0)
    await create(database, "a4", holder="unknown", now=4.0)
    await create(database, "a5", holder="embedded-1")
    found, _ = await database.read(runs.claimable, database, "new", "embedded-", 10, {})
    assert [run.id for run in found] == ["a3", "a1", "a4"]


async def test_the_queue_serves_the_team_with_the_fewest_runs_going_then_takes_turns(database):
    await database.write(leases.renew, database, "alive", 600)
    await create(database, "a0", holder="alive", team="a")
    for now, run_id in enumerate(["a1", "a2", "b1", "b2", "b3", "c1"]):
        await create(database, run_id, holder=None, now=now, team=run_id[0])

    async def order(last_turns):
        found, _ = await database.read(runs.claimable, database, "new", "embedded-", 5, last_turns)
        return " ".join(run.id for run in found)

    assert await order({}) == "b1 c1 a1 b2 a2"
    assert await order({"a": 2, "b": 1}) == "c1 b1 b2 a1 b3"
    assert await database.read(runs.count_queued, "b") == 3


async def test_only_the_action_that_took_effect_is_recorded(database):
    run = await create(database, "a1", holder=None)
    for now, user in [(2.0, "ann"), (3.0, "bob")]:
        action = actions.Action(now, "cancel", user, "", run.id, "")
        await write(database, Change(run, claimed(run, user, now), action=action))
    assert await listed_actions(database) == [("cancel", "ann"), ("start", "")]


async def test_only_a_fork_is_listed_as_one(database):
    fork = {"run_id": "a1", "node": "n", "taken": {}, "moved": {}}
    requests = {
        "input": Request("w", inputs={"fork": fork}),
        "nested": Request("w", inputs={"repository": {"FORK": {}}}),
        "message": Request("w", message='\0"fork":{'),
        "real": Request("w", message="\0", fork=Fork(**fork)),
    }
    for user, request in requests.items():
        await write(
            database, Change(None, replace(creation(user, owner=user).new, request=request))
        )
    assert await listed_actions(database) == [
        ("fork", "real"),
        *(("start", user) for user in ("message", "nested", "input")),
    ]


async def test_a_signals_payload_goes_when_its_run_is_pruned(database):
    def payload(run_id):
        return database.write(signals.expect, database, run_id, "wait", "built", 9.0)

    for run_id in ("a1", "a2"):
        await payload(run_id)
        await database.write(signals.deliver, run_id, "built", "an output", 1.0)
    await database.write(retention.mark_done, "pruned", ["a1"])
    await database.write(retention.mark_done, "cleaned", ["a2"])
    assert [await payload("a1"), await payload("a2")] == [None, ("an output", 1.0)]


async def test_an_idempotency_key_makes_one_run(database):
    assert await create(database, "a1", idempotency_key="k")
    assert await create(database, "a2", idempotency_key="k") is None
    assert (await database.read(runs.with_key, "k")).id == "a1"


async def test_a_claim_that_lost_leaves_no_opening_event(database):
    run = await create(database, "a1", idempotency_key="k")
    await take_over(database, run)
    await acknowledge(database, (1, 1), (2, 1))
    assert await take_over(database, run, "late") is None
    assert await create(database, "a2", idempotency_key="k") is None
    assert await waiting(database) == []


async def test_a_change_of_status_keeps_and_shows_a_cancel_that_came_first(database):
    run = await create(database, "a1")
    await write(database, Change(run, replace(run, cancel_requested=True)))
    paused = await write(database, Change(run, replace(run, status=Status.PAUSED, totals=b"\0")))
    assert paused.cancel_requested and paused == await database.read(runs.get, "a1")


async def test_changes_that_share_a_commit_keep_to_their_own_fields_and_order(database):
    first, second = await create(database, "a1"), await create(database, "a2")
    writer = RunWriter(database, Mock())
    changes = [
        Change(first, replace(first, cancel_requested=True)),
        Change(first, replace(first, workflow="renamed")),
        Change(second, replace(second, totals=b"\0")),
        Change(second, replace(second, status=Status.PAUSED)),
        Change(second, replace(second, workflow="too late")),
    ]
    written = await asyncio.gather(*map(writer.write, changes))
    assert [bool(run) for run in written] == [True, True, True, True, False]
    stored = [await database.read(runs.get, run_id) for run_id in ("a1", "a2")]
    assert stored[0] == replace(first, cancel_requested=True, workflow="renamed")
    assert stored[1] == replace(second, totals=b"\0", status=Status.PAUSED)


async def test_a_change_that_cannot_be_stored_fails_alone(database):
    writer = RunWriter(database, Mock())
    changes = creation("a1"), creation("a2", workflow=None), creation("a3")
    first, bad, last = await asyncio.gather(*map(writer.write, changes), return_exceptions=True)
    await writer.close()
    assert (first.id, isinstance(bad, Exception), last.id) == ("a1", True, "a3")
    assert await waiting(database) == [("a1", 1, 1), ("a3", 1, 1)]


async def test_files_larger_than_a_socket_holds_are_stored_with_their_run(database):
    large = files.Files.of({"w.yaml": "é?%s" * 4_000_000})
    assert await create(database, "a1", files=large)
    assert await database.read(files.load, large.digest) == large


async def test_a_write_waits_for_a_lock_without_holding_up_the_event_loop(database):
    run, release, locked = await create(database, "a1"), threading.Event(), threading.Event()

    def hold_the_run(connection):
        connection.exec_driver_sql("UPDATE executor_runs SET holder = holder")
        locked.set()
        release.wait()

    holding = asyncio.create_task(database.write(hold_the_run))
    await eventually(locked.is_set)
    claim = asyncio.create_task(take_over(database, run))
    assert not (await asyncio.wait([claim], timeout=0.3))[0]
    release.set()
    await holding
    assert (await claim).invocation == 2


async def test_a_connection_that_the_server_ended_is_replaced_without_an_error(postgres_url):
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with closing(Database(postgres_url)) as database:
        await ensure_schema(database, SCHEMA)
        writer = RunWriter(database, Mock())
        assert await writer.write(creation("a1"))
        with psycopg.connect(postgres_url, autocommit=True) as operator:
            operator.execute(f"SELECT pg_terminate_backend(pid) {others}")
            await eventually(lambda: not operator.execute(f"SELECT 1 {others}").fetchone())
        assert await writer.write(creation("a2"))
        await writer.close()


async def test_a_search_finds_words_and_the_start_of_an_id(database):
    await create(database, "a1", workflow="Fix-100%")
    await create(database, "b2", workflow="review", owner="ada@desk")

    async def found(search="", run_ids=()):
        anything = dict.fromkeys(["only_team", "status", "parent_id", "due_at", "before"])
        anything |= {"workflow": "", "include_sub_runs": False, "waiting": False, "labels": {}}
        page = await database.read(
            runs.newest, search=search, run_ids=list(run_ids), limit=9, **anything
        )
        return [run.id for run in page.values()]

    assert await found("É nul") == ["b2", "a1"]
    assert await found("fix É") == await found("%") == await found(run_ids=["a1", "c"]) == ["a1"]
    assert await found("ADA") == await found("b2") == ["b2"]
    assert await found("fix ada") == await found("message") == await found("2") == []


async def test_the_feed_names_runs_that_any_executor_changed(database):
    await create(database, "ff", holder=None)
    feed = Feed(database)
    changes, of_red = feed.watch(None), feed.watch("red")
    await anext(of_red)
    assert not (await anext(changes)).run_ids

    async def news():
        first = await anext(changes)
        assert not first.status_changed or (await anext(changes)).run_ids == first.run_ids
        return list(first.run_ids), first.status_changed

    run = await create(database, "a1", parent_id="ff")
    assert await news() == (["a1", "ff"], True)
    await append(database, 2)
    assert await news() == (["a1", "ff"], False)
    # The clock of the executor that ends it is far behind.
    await write(database, Change(run, replace(run, status=Status.FAILED, updated_at=2.0)))
    assert await news() == (["a1", "ff"], True)
    await create(database, "b2", holder=None, now=time.time())
    assert await news() == (["b2"], True)
    await changes.aclose()
    await create(database, "c3", holder=None, now=time.time(), team="red")
    assert (await anext(of_red)).run_ids == ["c3"]
    await of_red.aclose()


async def test_the_feed_stops_reading_with_its_last_watcher_even_after_an_outage(
    database, monkeypatch
):
    feed, before = Feed(database), asyncio.all_tasks()
    slow, later = feed.watch(None), feed.watch(None)
    await anext(slow)
    with monkeypatch.context() as patch:
        patch.setattr(database, "read", Mock(side_effect=Unavailable("down")))
        with pytest.raises(Unavailable):
            await asyncio.gather(*asyncio.all_tasks() - before)
    await anext(later)
    await later.aclose()
    await slow.aclose()
    await asyncio.sleep(0)
    assert asyncio.all_tasks() <= before
