"""Which news is the same news, how it is worded, and how long it is tried."""

import asyncio
from contextlib import closing
from datetime import UTC, datetime

import psutil
import pytest
from msgspec.structs import replace
from sqlalchemy import update

from executor_service.graph.outcomes import Gate, PauseKind
from executor_service.graph.targets import Target
from executor_service.lifecycle.run import Ending, PastAnswer, Request, Run, Status
from executor_service.notices import outbox, sending, wording
from executor_service.notices.outbox import Letter, Outbox
from executor_service.notices.posting import inert
from executor_service.store.tables import metadata
from executor_service.workflows.config import read_config
from runtally_api.accounting.v1.budgets_pb2 import BudgetStatus, Limit, StandingBudget
from runtally_api.accounting.v1.usage_pb2 import Totals
from runtally_api.executor.v1.executor_pb2 import RunMetadata
from service_kit.database import Database
from service_kit.errors import InvalidArgument, Unavailable
from tests.support.waiting import eventually

RUN = Run(
    id="a" * 32,
    root_id="a" * 32,
    workflow="w",
    files_digest="",
    status=Status.PAUSED,
    request=Request("w", labels={"team": "a"}),
    created_at=0,
    updated_at=0,
)
NOON = datetime(2027, 1, 5, 12, tzinfo=UTC).timestamp()


def paused(invocation, kind, reason="", seconds=None, gate=None, **fields):
    now = invocation * 10_000
    ending, wake_at = Ending(reason, kind, gate), seconds and now + seconds
    run = replace(RUN, invocation=invocation, updated_at=now, ending=ending, wake_at=wake_at)
    return wording.of_run(replace(run, **fields), [])


def gate(gate_id, *decisions):
    return Gate(RUN.id, "ask", "", "Go on?", decisions, gate_id)


ANSWERED = {"answers": (PastAnswer("g", "ask", "reject", "", "", 0),)}
GATE, WAIT, QUOTA = PauseKind.GATE, PauseKind.WAIT, PauseKind.QUOTA


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (paused(1, GATE, gate=gate("g")), paused(2, GATE, gate=gate("g")), True),
        (paused(1, GATE, gate=gate("g")), paused(2, GATE, gate=gate("h")), False),
        (paused(1, GATE, gate=gate("g")), paused(2, GATE, gate=gate("g"), **ANSWERED), False),
        (paused(1, WAIT, "node a", 60), paused(2, WAIT, "node a", 60), True),
        (paused(1, WAIT, "node a", 60), paused(2, WAIT, "node b", 60), False),
        (paused(1, WAIT, "node a", 20_000), paused(2, WAIT, "node a", 10_000), True),
        (paused(1, QUOTA, "request 1", 60), paused(2, QUOTA, "request 2", 900), True),
        (paused(1, QUOTA, "", 60), paused(2, QUOTA, "", 9000), False),
        (paused(1, QUOTA, "", 9000), paused(2, QUOTA, "", 9000), False),
        (paused(1, None, status=Status.FAILED), paused(2, None, status=Status.FAILED), False),
    ],
)
def test_only_fresh_news_has_a_fresh_id(first, second, same):
    assert (first.id == second.id) is same


def test_a_lower_bound_is_marked_and_a_decision_is_quoted():
    totals = RunMetadata(usage=Totals(cost_usd="1.5", cost_complete=False)).SerializeToString()
    notice = paused(1, GATE, gate=gate("g", "a b;c"), totals=totals)
    assert "at least $1.5" in notice.text and not notice.cost_complete
    assert notice.commands == [f"runtally decide {RUN.id} 'a b;c' --gate g"]


def test_a_wait_for_an_event_names_the_command_that_sends_it():
    notice = paused(1, WAIT, seconds=60, ending=Ending(pause=WAIT, events=("ci done",)))
    assert notice.commands == [f"runtally signal {RUN.id} 'ci done'"]


def marks(cost, team="a", asked_at=NOON, now=NOON):
    limit = Limit(max_cost_usd="10")
    budget = StandingBudget(
        label_key="team", label_value=team, period="day", time_zone="Asia/Tokyo", limit=limit
    )
    status = BudgetStatus(budget=budget, spent=Totals(cost_usd=cost))
    return {n.budget["percent"]: n.id for n in wording.of_budget(RUN, status, asked_at, now)}


def test_a_budget_has_one_notice_for_each_mark_and_day_of_its_zone():
    assert [list(marks(cost)) for cost in ("7.99", "8", "10")] == [[], [80], [80, 100]]
    assert marks("8")[80] == marks("11")[80] and not marks("11", team="b")
    next_day = NOON + 3 * 3600
    assert marks("8", asked_at=next_day, now=next_day)[80] != marks("8")[80]
    assert not marks("8", asked_at=next_day - 1, now=next_day)


def test_text_calls_nobody_in_a_chat():
    text = inert("@here <!channel> <@U1> me@example.test \x1b[2J a < b")
    assert text == "@\u200bhere <\u200b!channel> <\u200b@\u200bU1> me@example.test [2J a < b"


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ("{}", "either `url` or `command`"),
        ("{url: 'a://b', command: c}", "either `url` or `command`"),
        ("{url: example.test}", "with a scheme"),
        ("{command: c, secret: s}", "signs a webhook"),
        ("{command: c, on: [done]}", "cannot be 'done'.*completed"),
    ],
)
def test_a_bad_target_is_refused_with_its_line(entry, complaint):
    with pytest.raises(InvalidArgument, match=f"config.yaml:2.*{complaint}"):
        read_config("config.yaml", f"notify:\n  - {entry}\n")


async def test_a_notice_has_one_sender_at_a_time_and_is_given_up_after_a_day(database_url):
    letters = [Letter(paused(1, WAIT), Target(command="true"), "")]
    with closing(Database(database_url)) as database:
        await database.write(metadata.create_all)
        box, write = Outbox(database, "servers"), database.write
        await write(box.add, letters, None)
        assert await write(Outbox(database, "commands").take, [], 0) is None
        # The first sender dies, and its time runs out.
        assert (await write(box.take, [], -1)).letter.notice.id == letters[0].notice.id
        takers = await asyncio.gather(*[write(box.take, [], 60) for _ in range(4)])
        (taken,) = filter(None, takers)
        assert await write(box.postpone, taken)
        assert 0 < await database.read(box.seconds_until_due) <= 4.01

        older = outbox.notices.c.created_at - outbox.GIVE_UP_SECONDS
        await write(lambda c: c.execute(update(outbox.notices).values(created_at=older)))
        assert not await write(box.postpone, taken)
        await write(box.add, letters, None)
        assert await database.read(box.seconds_until_due) is None


async def test_a_command_that_hangs_is_ended_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "SEND_SECONDS", 1)
    letter = Letter(paused(1, WAIT), Target(command="sleep 100 & echo $! > pid; wait"), "")
    with pytest.raises(Unavailable, match="no answer within 1 s"):
        await sending.send(letter, tmp_path)

    def is_gone():
        try:
            return psutil.Process(int((tmp_path / "pid").read_text())).status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    await eventually(is_gone)
