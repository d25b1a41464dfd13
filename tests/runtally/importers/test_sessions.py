"""Session logs into a real ledger: whole, as they grow, and after things have gone wrong."""

import asyncio
import json
import random
import re
import shutil
import sqlite3
from contextlib import asynccontextmanager, closing
from uuid import UUID

import msgspec
import pytest

from executor_service.providers.messages_response import MessagesResponse
from runtally.importers.sessions import batches, reading
from runtally.importers.sessions.claude_usage import read_usage
from runtally.importers.sessions.cursors import Cursors
from runtally.importers.sessions.files import AGENTS
from runtally.importers.sessions.logs import zstd
from runtally.importers.sessions.sending import send_new_usage
from tests.support.ledger import open_ledger
from tests.support.session_logs import SOURCES, expected, write_corpus
from tests.tools.make_logs import LEGS, stamp

START = 1_795_000_000
THREAD = "01a1df4c-98c8-7058-bf96-92deab87b291"


class Machine:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"

    @asynccontextmanager
    async def ledger_at(self, name):
        url = f"sqlite:///{self.folder / name}"
        async with open_ledger(url, self.folder / "prices.yaml") as self.ledger:
            yield self

    async def run_import(self, agent="claude"):
        result = await send_new_usage(
            self.ledger.stub,
            AGENTS[agent],
            self.home / f".{agent}",
            self.folder / f"{agent}.db",
            lambda _: None,
        )
        assert result.refusals == []
        return result

    async def spend(self, agent, *keys):
        where = [{"key": "source", "value": SOURCES[agent]}]
        return await self.ledger.ask("GetSpend", group_by=keys, where=where)

    async def totals(self, agent="claude"):
        """After an import: input, output and the sessions that are a lower bound."""
        self.result = await self.run_import(agent)
        spend = await self.spend(agent, "session")
        short = {row.key for row in spend.rows if not row.usage.complete}
        return spend.total.input_tokens, spend.total.output_tokens, short

    def append(self, name, *lines):
        folder = ".codex/sessions" if name.startswith("rollout") else ".claude/projects/p"
        # One letter stands for the id in a Claude Code file's name.
        path = self.home / folder / re.sub(r"^\w\b", lambda m: str(UUID(int=ord(m[0]))), name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            for line in lines:
                file.write(line if isinstance(line, bytes) else f"{json.dumps(line)}\n".encode())
        return path


@pytest.fixture
async def machine(tmp_path):
    async with Machine(tmp_path).ledger_at("ledger.db") as opened:
        yield opened


def line(kind, second, session="s", **fields):
    return {"type": kind, "timestamp": stamp(START + second), "sessionId": session, **fields}


def request(second, **fields):
    return line("api-request", second, id=f"ref{second}", **fields)


def counts(tokens, output=10):
    cache = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    return {"input_tokens": tokens, "output_tokens": output, **cache}


def answer(second, tokens=100, *, name="", stop="end_turn", output=10, **fields):
    message = {"id": name or f"msg_{second:012}", "model": "claude-sonnet-4-6", "stop_reason": stop}
    message["usage"] = counts(tokens, output)
    return line("assistant", second + 0.5, message=message, requestRef=f"ref{second}", **fields)


def exchange(second, tokens=100, **fields):
    return [request(second, **fields), answer(second, tokens, **fields)]


def exit_with(tokens, output, model="claude-sonnet-4-6", **more):
    totals = {model: {"inputTokens": tokens, "outputTokens": output, **more}}
    return {"type": "cost-state", "startTime": START * 1000, "modelUsage": totals}


@pytest.mark.parametrize(("seed", "legacy"), [(11, 0.2), (12, 0), (13, 0.7)])
async def test_a_corpus_counts_exactly_once_and_outlives_its_logs(machine, seed, legacy):
    truth = write_corpus(machine.home, 30, seed, legacy)
    for agent in AGENTS:
        assert await machine.totals(agent) == expected(truth, agent)
        total = (await machine.spend(agent, "model")).total
        for leg in set(LEGS) - {"cache_write_1h"}:
            assert getattr(total, f"{leg}_tokens") == truth[agent]["on_disk"][leg]
        assert await machine.totals(agent) == expected(truth, agent)
        assert machine.result.changed_sessions == 0
        (machine.folder / f"{agent}.db").write_text("not a database, " * 100)
        assert await machine.totals(agent) == expected(truth, agent)
        assert machine.result.changed_sessions == machine.result.sessions
        shutil.rmtree(machine.home / f".{agent}")
        assert await machine.totals(agent) == expected(truth, agent)
    for key in ("model", "day", "session"):
        rows = (await machine.spend("codex", key)).rows
        true = {name: legs["input"] for name, legs in truth["codex"][f"by_{key}"].items()}
        assert {row.key: row.usage.input_tokens for row in rows if row.usage.input_tokens} == true
    for file in machine.folder.glob("*.db*"):
        assert b"invoice" not in file.read_bytes(), "a word of the prompts and outputs"


@pytest.mark.parametrize("seed", [21, 22])
async def test_logs_that_are_imported_while_they_grow(machine, seed):
    truth, rng = write_corpus(machine.home, 20, seed), random.Random(seed)
    whole = {path: path.read_bytes() for path in sorted(machine.home.rglob("*.jsonl*"))}
    cuts = {path: sorted(rng.choices(range(len(text)), k=3)) for path, text in whole.items()}
    for step in range(3):
        for path, text in whole.items():
            path.write_bytes(text[: cuts[path][step]])
        for agent in AGENTS:
            assert (await machine.totals(agent))[2], "what is under way is a lower bound"
    for path, text in whole.items():
        path.write_bytes(text)
    for agent in AGENTS:
        assert await machine.totals(agent) == expected(truth, agent)


async def test_sessions_that_span_events_and_requests_read_by_another_process(machine, monkeypatch):
    monkeypatch.setattr(batches, "_WORTH_A_PROCESS", 0)
    machine.append("s.jsonl", *(answer(second, 1) for second in range(12_000)))
    machine.append("t.jsonl", *exchange(20_000, session="t"))
    assert await machine.totals() == (12_100, 120_010, set())


async def test_only_new_lines_are_read(machine, monkeypatch):
    machine.append("s.jsonl", *exchange(1), *exchange(2))
    machine.append("t.jsonl", *exchange(3, session="t"))
    await machine.run_import()
    machine.append("s.jsonl", *exchange(4))
    seen, read = [], reading.ClaudeLog.read
    monkeypatch.setattr(
        reading.ClaudeLog, "read", lambda *call: (seen.extend(call[1]), read(*call))
    )
    assert await machine.totals() == (400, 40, set())
    assert (len(seen), machine.result.changed_sessions) == (2, 1)


async def test_a_ledger_that_was_restored_or_replaced_gets_everything_again(tmp_path):
    machine = Machine(tmp_path)
    machine.append("s.jsonl", *exchange(1))
    async with machine.ledger_at("ledger.db"):
        await machine.run_import()
        with (
            closing(sqlite3.connect(tmp_path / "ledger.db")) as live,
            closing(sqlite3.connect(tmp_path / "backup.db")) as backup,
        ):
            live.backup(backup)
        for second, session in (2, "t"), (3, "u"):
            machine.append(f"{session}.jsonl", *exchange(second, session=session))
            await machine.run_import()
    for name in ("backup.db", "other.db"):
        async with machine.ledger_at(name):
            assert await machine.totals() == (300, 30, set())


async def test_a_gap_is_closed_although_the_import_that_opened_it_was_killed(machine, monkeypatch):
    machine.append("s.jsonl", *exchange(1), request(2))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Cursors, "advance", lambda *_: 1 / 0)
        await machine.run_import()
    assert not (await machine.spend("claude")).total.complete
    machine.append("s.jsonl", answer(2))
    assert await machine.totals() == (200, 20, set())


async def test_of_two_imports_at_once_one_waits_for_the_other(machine):
    truth = write_corpus(machine.home, 5, seed=31)
    results = await asyncio.gather(machine.run_import(), machine.run_import())
    assert sorted(bool(result.changed_sessions) for result in results) == [False, True]
    assert await machine.totals() == expected(truth, "claude")


@pytest.mark.parametrize("how", ["truncated", "rewritten", "replaced"])
async def test_a_file_that_is_no_longer_the_same_is_read_again(machine, how):
    path = machine.append("s.jsonl", *exchange(1), *exchange(2), exit_with(200, 20))
    await machine.run_import()
    path.rename(path.with_suffix(".old")) if how == "replaced" else path.write_bytes(b"")
    later = range(3, 4 if how == "truncated" else 9)
    machine.append("s.jsonl", *(each for second in later for each in exchange(second)))
    responses = 2 + len(later)
    machine.append("s.jsonl", exit_with(100 * responses, 10 * responses))
    assert await machine.totals() == (100 * responses, 10 * responses, set())


@pytest.mark.parametrize(
    "bad",
    [
        b'{"type":"assistant","message":{"us\n',
        b"\0\0\0\0\n",
        b"[" * 100_000 + b"\n",
        b"[1]\n",
        b'{"type":"assistant","message":5}\n',
        b'{"type":"assistant","timestamp":"soon"}\n',
    ],
    ids=["torn", "zeros", "deep", "list", "shape", "time"],
)
async def test_a_line_that_cannot_be_read_is_reported_until_it_is_removed(machine, bad):
    path = machine.append("s.jsonl", *exchange(1), bad, *exchange(2))
    assert await machine.totals() == (200, 20, {"s"})
    [problem] = machine.result.problems
    assert problem == f"{path}, at byte {path.read_bytes().index(bad)}: a line cannot be read"
    path.write_bytes(path.read_bytes().replace(bad, b""))
    assert await machine.totals() == (200, 20, set())


async def test_odd_lines_that_hide_nothing(machine):
    first, second = (json.dumps(answer(n, cwd="/a\ud83d", text="\ud83d")).encode() for n in (1, 2))
    unknown = {"type": "new-kind", "timestamp": 5, "message": "hello"}
    machine.append("data.jsonl", b"no log of Claude Code's\n")
    machine.append("s.jsonl", b"\xef\xbb\xbf" + first + b"\r\n\n", unknown, second)
    assert await machine.totals() == (200, 20, set())
    assert machine.result.problems == []


async def test_a_deleted_subagent_file_does_not_count_again_as_a_remainder(machine):
    result = line("user", 5, toolUseResult={"agentId": "a"})
    machine.append("s.jsonl", *exchange(1), result, exit_with(150, 20))
    subagent = machine.append("s/subagents/agent-a.jsonl", *exchange(2, 50, agentId="a", cwd="/p"))
    assert await machine.totals() == (150, 20, set())
    subagent.unlink()
    machine.append("s.jsonl", *exchange(9), exit_with(250, 30))
    assert await machine.totals() == (250, 30, set())
    (machine.folder / "claude.db").unlink()
    assert await machine.totals() == (250, 30, {"s"})


@pytest.mark.parametrize("folder", ["subagents", "rollout-plans"])
async def test_the_folders_above_the_logs_may_have_any_name(machine, folder):
    machine.home = machine.folder / folder / "home"
    machine.append("s.jsonl", *exchange(1), exit_with(170, 30))
    machine.append("s/subagents/agent-a.jsonl", *exchange(2, 50, agentId="a", cwd="/p"))
    assert await machine.totals() == (170, 30, set())
    (machine.home / ".codex").mkdir()
    (machine.home / ".codex/history.jsonl").write_text("{}\n")
    assert (await machine.run_import("codex")).sessions == 0


async def test_a_session_that_moves_to_another_project_folder(machine):
    path = machine.append("s.jsonl", *exchange(1), request(2))
    await machine.run_import()
    machine.append("s.jsonl", answer(2))
    path.parent.rename(path.parent.with_name("q"))
    assert await machine.totals() == (200, 20, set())


async def test_a_compaction_whose_answer_is_dated_after_its_boundary(machine):
    machine.append("s.jsonl", *exchange(1), line("system", 3, subtype="compact_boundary"))
    assert await machine.totals() == (100, 10, {"s"})
    call = {"type": "model_call", "source": "compact"}
    sent = line("attachment", 2, uuid="a", attachment=call | {"sent": {"model": "m"}})
    came = line("attachment", 4, uuid="b", attachment=call | {"came": {"usage": counts(50)}})
    machine.append("s/subagents/model-calls/calls.jsonl.record", sent, came)
    assert await machine.totals() == (150, 20, set())


REFUSED = line("system", 1.5, subtype="api_error", error={"status": 529})
CUT = line("system", 1.5, subtype="api_error", error={"connection": {}})
STOPPED = answer(2, stop=None, output=1, isAbortedMidStream=True)
COPY = answer(1, requestSessionId="gone")
CALL = {"type": "model_call", "sent": {"model": "claude-sonnet-4-6"}}
SIDE_CALL = line("attachment", 5, uuid="u", attachment=CALL | {"came": {"usage": counts(100)}})
SAME_ID = [each for n in (1, 2) for each in (request(n), answer(n, name="msg_everywhere"))]
CLAUDE_CASES = {
    "an HTTP error is free": ([request(1), REFUSED, *exchange(2)], (100, 10, False)),
    "a cut": ([request(1), CUT, *exchange(2), exit_with(170, 11)], (170, 11, True)),
    "a side request": ([*exchange(1), exit_with(170, 30)], (170, 30, False)),
    "an estimate": ([*exchange(1), request(2), exit_with(200, 40), STOPPED], (200, 11, True)),
    "a gateway's name": ([*exchange(1), exit_with(100, 10, "ours")], (100, 10, False)),
    "a gateway's one id": (SAME_ID, (200, 20, False)),
    "a fork of what is gone": ([COPY, *exchange(2), exit_with(200, 20)], (200, 20, False)),
    "and with side requests": ([COPY, *exchange(2), exit_with(900, 90)], (200, 20, True)),
    "and behind its copies": ([COPY, *exchange(2), exit_with(150, 15)], (200, 20, True)),
    "and a later side call": (
        [COPY, *exchange(2), exit_with(200, 20), SIDE_CALL, exit_with(300, 30)],
        (300, 30, False),
    ),
}


@pytest.mark.parametrize("case", CLAUDE_CASES)
async def test_claude(machine, case):
    lines, (tokens, output, is_short) = CLAUDE_CASES[case]
    machine.append("s.jsonl", *lines)
    short = ({"s"} if is_short else set()) | ({"gone"} if COPY in lines else set())
    assert await machine.totals() == (tokens, output, short)


async def test_an_original_that_was_imported_stays_exact_when_only_its_fork_is_left(machine):
    original = machine.append("g.jsonl", *exchange(1, session="gone"))
    await machine.run_import()
    original.unlink()
    machine.append("s.jsonl", COPY, *exchange(2))
    assert await machine.totals() == (200, 20, set())


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"speed": "fast", "service_tier": "priority", "inference_geo": "us"},
        {"cache_read_input_tokens": 7, "output_tokens_details": {"thinking_tokens": 2}},
        {"cache_creation_input_tokens": 9, "cache_creation": {"ephemeral_1h_input_tokens": 4}},
        {"iterations": [{"type": "message", **counts(100)}]},
        {"iterations": [{"type": "compaction", **counts(7)}, {"type": "message", **counts(100)}]},
        {"server_tool_use": {"web_search_requests": 2}},
        {"audio_tokens": 3},
        {"input_tokens": -1},
    ],
    ids=str,
)
@pytest.mark.parametrize("stop", ["end_turn", "refusal", None])
def test_usage_is_read_as_a_workflow_reads_it(more, stop):
    response = MessagesResponse("msg_1", "m", 0)
    response.update(counts(100) | more, stop)
    ours = read_usage(msgspec.Raw(json.dumps(counts(100) | more)), "msg_1", "m", stop)

    def as_priced(usage):
        usage.ClearField("time")
        return usage

    assert list(map(as_priced, ours)) == list(map(as_priced, response.usages))


def rollout(second, kind, **payload):
    if kind not in ("session_meta", "token_usage_record", "response_item"):
        kind, payload = "event_msg", {"type": kind, **payload}
    return {"timestamp": stamp(START + second), "type": kind, "payload": payload}


def old_count(second, total):
    last, so_far = ({"input_tokens": n, "output_tokens": n // 10} for n in (100, total))
    info = {"total_token_usage": so_far, "last_token_usage": last}
    return rollout(second, "token_count", info=info)


def turn(second, total, record=True):
    usage = {"input_tokens": 100, "output_tokens": 10}
    return [
        rollout(second, "task_started", turn_id=f"t{second}"),
        rollout(second, "response_item", type="message", role="assistant"),
        *[rollout(second, "token_usage_record", response_id=f"resp_{second:012}", usage=usage)]
        * record,
        old_count(second, total),
        rollout(second, "task_complete"),
    ]


META = rollout(0, "session_meta", id=THREAD, cwd="/p", git={"branch": "fix"})
LIMIT = rollout(1, "task_complete", error={"codex_error_info": "usage_limit_exceeded"})
STARTED, NO_COUNT = rollout(1, "task_started", turn_id="t"), rollout(1, "token_count", info=None)
OLD_FORK = rollout(0, "session_meta", id="fork", forked_from_id="parent")
CODEX_CASES = {
    "an old file that was resumed": ([META, *turn(1, 100, False), *turn(2, 200)], (200, False)),
    "a used-up limit": ([META, STARTED, NO_COUNT, LIMIT, *turn(2, 100)], (100, False)),
    "a cut": ([META, STARTED, NO_COUNT, *turn(2, 100)[1:]], (100, True)),
    "a missing count": ([META, *turn(1, 100, False), *turn(2, 300, False)], (200, True)),
    "a bad first line": ([b"{\n", *turn(1, 100)], (100, True)),
    "a replay with no times in its ids": (
        [OLD_FORK, *turn(0.001, 100, False), *turn(0.002, 200, False), *turn(5, 300, False)],
        (100, False),
    ),
}


@pytest.mark.parametrize("case", CODEX_CASES)
async def test_codex(machine, case):
    lines, wanted = CODEX_CASES[case]
    machine.append("rollout-1.jsonl", *lines)
    tokens, _, short = await machine.totals("codex")
    assert (tokens, bool(short)) == wanted


async def test_a_codex_file_is_followed_into_the_archive_and_through_compression(machine):
    *under_way, end = [META, *turn(1, 100, False)]
    path = machine.append("rollout-1.jsonl", *under_way)
    assert await machine.totals("codex") == (100, 10, {THREAD})
    machine.append("rollout-1.jsonl", end, *turn(2, 200))
    archived = machine.home / ".codex/archived_sessions/rollout-1.jsonl.zst"
    archived.parent.mkdir()
    packed = zstd.compress(path.read_bytes())
    path.unlink()
    archived.write_bytes(packed[:-5])
    assert await machine.totals("codex") == (100, 10, {THREAD})
    assert "the rest cannot be read" in machine.result.problems[0]
    archived.write_bytes(packed)
    assert await machine.totals("codex") == (200, 20, set())
    [row] = (await machine.spend("codex", "project", "label:branch")).rows
    assert row.keys == ["/p", "fix"]


async def test_the_latest_reading_of_a_limit_is_kept(machine):
    for name, second, used in ("rollout-1.jsonl", 9, 80), ("rollout-2.jsonl", 5, 30):
        primary = {"used_percent": used, "window_minutes": 300, "resets_at": START + 600}
        count = rollout(second, "token_count", rate_limits={"primary": primary})
        machine.append(name, rollout(0, "session_meta", id=name), count)
    await machine.run_import("codex")
    [limit] = (await machine.ledger.ask("ListLimits")).limits
    assert (limit.reading.used_percent, limit.reading.resets_at.seconds) == (80, START + 600)
