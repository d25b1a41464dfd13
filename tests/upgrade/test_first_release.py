"""What the first release stored opens under today's code, and its unfinished runs go on.

That release is unpacked from this repository's history, and runs as a real process.
"""

import json
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.cli import TOKEN
from tests.support.runs import bash, once, spend, tally, times, write_workflow

RELEASE = "2a30dd6d5eb50039c34de410742f4306a80cac6a"
PACKAGES = ["accounting_service", "executor_service", "runtally", "service_kit", "protos"]
REPOSITORY = Path(__file__).parents[2]
PYTHON = [sys.executable]
# By workflow, the input tokens of the whole run once it has completed, and whether that is exact.
# Each node that pays reports 100, and a stopped or killed one leaves the total a lower bound.
AT_THE_END = {
    "completed": (100, True),
    "failed": (300, True),
    "gate": (200, True),
    "gates": (300, True),
    "parent": (300, True),
    "child": (200, True),
    "loop": (300, False),
    "killed": (200, False),
    "outbox": (200, False),
}

# Both versions run this program. It takes its steps from its argument, and prints every run.
CLIENT = """
import json, sys
from google.protobuf.json_format import MessageToDict
from runtally.client import Client, status_name

with Client() as client:
    ids = {run.workflow: run.run_id for run in client.list()}
    for step, name in json.loads(sys.argv[1]):
        if step == "start":
            ids[name] = client.start(name, "hello", labels={"team": "docs"}, wait=True).run_id
        elif step == "resume":
            client.resume(ids[name], wait=True)
        else:
            client.decide(ids[name], step, "fine", wait=True)
    runs = {
        run.workflow: {
            "id": run.run_id,
            "status": status_name(run),
            "error": run.error,
            "gate": run.gate.message,
            "stored": MessageToDict(run.metadata),
            "counted": MessageToDict(client.usage(run.run_id)),
            "result": client.output(run.run_id) if run.result_node_id else None,
        }
        for run in reversed(client.list(include_sub_runs=True))
    }
print(json.dumps(runs))
"""

RECORDER = """
import sys
from runtally.recorder import Recorder

with Recorder(sys.argv[1], accounting=sys.argv[2], close_timeout=float(sys.argv[3])) as recorder:
    recorder.record({"input_tokens": 70, "output_tokens": 7}, model="claude-sonnet-4-6")
"""

# Forty responses, so that they are stored apart from their node, in each of two runs.
RESPONSES = """
import sys
from runtally.recorder import Recorder

for run_id in sys.argv[1:]:
    with Recorder(run_id, labels={"team": run_id}) as recorder, recorder.step("a") as step:
        for number in range(40):
            used = {"input_tokens": 10, "output_tokens": 1}
            step.record(used, model="claude-sonnet-4-6", response_id=f"msg_{number:024}")
        step.record(used, model="no-such-model", response_id="line 1")
"""

DIGESTS = """
import json, pathlib, sys
from executor_service.workflows.loader import load_workflow

files = {str(path): path.read_text() for path in pathlib.Path(".runtally").rglob("*.yaml")}
nodes = load_workflow(files, "w", **json.loads(sys.argv[1])).graph.nodes
print(json.dumps({name: node.digest for name, node in nodes.items()}))
"""

STEPS = """
import asyncio, os

async def pay(context):
    with open(os.path.expanduser("~/outbox-a.tally"), "a") as file:
        file.write("x\\n")
    while not os.path.exists(os.path.expanduser("~/go")):
        await asyncio.sleep(0.02)
    context.report_usage(input_tokens=100, output_tokens=10, model="claude-sonnet-4-6")
    return "paid"
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The environment in which Python imports the release instead of today's code."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE, *PACKAGES], cwd=REPOSITORY, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout lacks the first release: {archive.stderr.decode()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": f"{folder}:{folder / 'protos'}"}


def paid(workflow, node_id, *lines, after=None):
    """A node that counts its runs, reports 100 input tokens and then does `lines`."""
    first = tally(f"{workflow}-{node_id}"), spend(100, 10)
    return bash(node_id, *first, *lines, depends_on=[after] if after else [])


def gate(node_id, after, **keys):
    approval = {"message": f"{node_id} after $a.output?", "capture_response": True}
    return {"id": node_id, "approval": approval, "depends_on": [after], **keys}


def write_workflows(cli):
    def flow(name, *nodes, **keys):
        write_workflow(cli, name, paid(name, "a", "echo one"), *nodes, **keys)

    def stall(name):
        return once(name, "sleep 600")

    write_workflow(
        cli, "completed", paid("completed", "a", 'echo kept > "$STATE_DIR/note"; echo 1')
    )
    flow(
        "failed",
        paid("failed", "b", once("failed", "exit 1"), 'echo "$a.output $INPUTS_WHO"', after="a"),
        inputs={"who": {"default": "Ada"}},
        budget={"max_cost_usd": 5},
    )
    # A new run would be refused for this `timeout`, which does nothing.
    flow("gate", gate("ok", "a", timeout=1000), paid("gate", "b", "echo $ok.output", after="ok"))
    flow(
        "gates",
        gate("first", "a"),
        paid("gates", "b", after="first"),
        gate("second", "b"),
        paid("gates", "c", "echo $first.output $second.output", after="second"),
    )
    flow("parent", {"id": "sub", "workflow": "child", "depends_on": ["a"]})
    child_end = bash("b", once("child", "exit 1"), spend(100, 10), "echo two", depends_on=["a"])
    flow("child", child_end)
    check = bash("b", f'[ "$a.output" = 1 ] || {stall("loop")}', "echo $a.output", depends_on=["a"])
    count = paid("loop", "a", 'wc -l < "$HOME/loop-a.tally" | tr -d " "')
    body = {"nodes": [count, check], "until_bash": '[ "$a.output" = 3 ]', "max_iterations": 3}
    write_workflow(cli, "loop", {"id": "rounds", "loop_group": body})
    flow("killed", bash("b", stall("killed"), spend(100, 10), "echo $a.output", depends_on=["a"]))
    cli.write("steps.py", STEPS)
    pay = {"id": "a", "call": "steps:pay"}
    last = paid("outbox", "b", "echo $a.output", after="a")
    write_workflow(cli, "outbox", pay, last, inputs={"who": {"default": "Ada"}})
    prompt = "This is run $WORKFLOW_ID. [[model tag=chat]]"
    write_workflow(cli, "chat", {"id": "a", "prompt": prompt, "persist_session": True})
    write_workflow(cli, "state", bash("a", 'cat "$STATE_DIR/note"'))
    cli.make_repository()


def client(cli, *steps, env=None):
    return cli.spawn("-c", CLIENT, json.dumps(steps), program=PYTHON, env=env).finish().json


def each(step, names):
    return [(step, name) for name in names.split()]


def rows_in_outbox(cli):
    if url := cli.env.get("RUNTALLY_DB"):
        from psycopg import connect
    else:
        from sqlite3 import connect

        url = cli.home / "executor.db"
    with closing(connect(url)) as database:
        return database.execute("SELECT count(*) FROM executor_outbox").fetchone()[0]


def as_far_as(old, new):
    """`new`, less the keys that `old` does not have."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(value, new.get(key)) for key, value in old.items()}
    return new


def store_with_release(cli, release, ledger_address, wait_until):
    """Returns the runs and budgets as the release showed them, before its two crashes."""
    home = Path(cli.env["HOME"])
    where = cli.spawn(
        "-c", "import runtally; print(runtally.__file__)", program=PYTHON, env=release
    )
    assert where.finish().stdout.startswith(release["PYTHONPATH"].split(":")[0])

    recorder = cli.spawn("-c", RECORDER, "spooled", ledger_address, 0, program=PYTHON, env=release)
    cli("budget", "set", "team=docs", "--per", "month", "--max-cost", 50, env=release)
    assert "not delivered yet" in recorder.finish().stderr
    loop = cli.spawn("run", "loop", env=release)
    wait_until((home / "loop.once").exists)
    loop.interrupt()
    loop.finish(3)
    starts = each("start", "completed failed gate gates parent chat")
    runs = client(cli, *starts, ("approve", "gates"), env=release)
    budgets = cli.json("budget", "list", env=release)

    # No command of the release follows these two, since it would recover them.
    killed = cli.spawn("run", "killed", env=release)
    wait_until((home / "killed.once").exists)
    crash = {"RUNTALLY_CRASH_AT": "executor.outbox.after_commit:2"}
    unsent = cli.spawn("run", "outbox", env=release | crash)
    wait_until(lambda: times(cli, "outbox-a"))
    killed.kill()
    (home / "go").touch()
    unsent.finish(-signal.SIGKILL)
    assert rows_in_outbox(cli)
    return runs, budgets


def test_nodes_keep_the_digests_that_the_first_release_gave_them(cli, release):
    """A node whose digest has changed runs again on a resume, with every node below it."""
    tiers = [
        {"id": f"{provider}-{tier}", "prompt": "x", "provider": provider, "model": tier}
        for provider in ("claude", "codex", "anthropic", "openai")
        for tier in ("small", "medium", "large")
    ]
    others = [
        {"id": "function", "call": "steps:pay"},
        {"id": "gate", "approval": {"message": "x", "on_reject": {"prompt": "x"}}, "timeout": 9},
        {"id": "loop", "loop": {"prompt": "x", "until": "X", "max_iterations": 2}},
        {"id": "child", "workflow": "other"},
        {"id": "block", "include": "other"},
    ]
    keys = {"inputs": {"who": {"default": "Ada"}}, "thinking": "adaptive", "budget": {"usd": 1}}
    write_workflow(cli, "w", *tiers, *others, **keys)
    write_workflow(cli, "other", bash("a", "python tool.py"), **keys)
    old = cli.spawn("-c", DIGESTS, "{}", program=PYTHON, env=release).finish().json
    new = cli.spawn("-c", DIGESTS, '{"first_release": true}', program=PYTHON).finish().json
    assert len(old) == len(tiers) + len(others)
    assert new == old


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_what_the_first_release_stored_goes_on(cli, release, database, request, wait_until):
    if database == "postgres":
        cli.env["RUNTALLY_DB"] = request.getfixturevalue("postgres_url")
    write_workflows(cli)
    ledger = cli.server("accounting")
    old, old_budgets = store_with_release(cli, release, ledger.address, wait_until)
    assert {name: run["status"] for name, run in old.items()} == {
        **dict.fromkeys(["completed", "chat"], "completed"),
        **dict.fromkeys(["failed", "parent", "child"], "failed"),
        **dict.fromkeys(["gate", "gates", "loop"], "paused"),
    }
    assert old["gates"]["gate"] == "second after one?"

    opened = client(cli)
    assert as_far_as(old, opened) == old
    for name in ("killed", "outbox"):
        assert opened[name]["status"] == "paused"
        assert opened[name]["counted"]["usage"]["inputTokens"] == "100"
    budgets = cli.json("budget", "list")
    assert [as_far_as(*pair) for pair in zip(old_budgets, budgets, strict=True)] == old_budgets

    cli("approve", old["gates"]["id"], "good")
    resumes = each("resume", "failed parent loop killed outbox")
    new = client(cli, ("approve", "gate"), *resumes, *each("start", "chat state"))
    assert {name: run["error"] for name, run in new.items() if run["status"] != "completed"} == {}
    totals = {name: new[name]["stored"]["usage"] for name in AT_THE_END}
    assert {
        name: (int(usage["inputTokens"]), usage["complete"]) for name, usage in totals.items()
    } == AT_THE_END
    assert {name: new[name]["result"] for name in [*AT_THE_END, "state"]} == {
        "completed": "1",
        "failed": "one Ada",
        "gate": "fine",
        "gates": "fine good",
        "parent": "two",
        "child": "two",
        "loop": "3",
        "killed": "one",
        "outbox": "paid",
        "state": "kept",
    }
    assert new["child"]["id"] == old["child"]["id"]
    cli("ledger", "verify")

    home = Path(cli.env["HOME"])
    ran = {file.stem: times(cli, file.stem) for file in home.glob("*.tally")}
    assert {name: count for name, count in ran.items() if count > 1} == {"failed-b": 2, "loop-a": 3}
    conversations = [file.read_text() for file in home.glob(".claude/projects/*/*.jsonl")]
    prompts = [f"This is run {runs['chat']['id']}." for runs in (old, new)]
    assert prompts[0] != prompts[1]
    assert any(all(prompt in text for prompt in prompts) for text in conversations)

    ledger.start()
    token = {"RUNTALLY_TOKEN": TOKEN}
    cli.spawn("-c", RECORDER, "later", ledger.address, 60, program=PYTHON, env=token).finish()
    usage = cli.json("show", "spooled", env=token | {"RUNTALLY_ACCOUNTING": ledger.address})[
        "usage"
    ]
    assert (usage["input_tokens"], usage["output_tokens"], usage["complete"]) == (70, 7, True)


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_first_releases_responses_count_once(cli, release, database, request):
    if database == "postgres":
        cli.env["RUNTALLY_DB"] = request.getfixturevalue("postgres_url")
    cli.spawn("-c", RESPONSES, "first", "second", program=PYTHON, env=release).finish()
    assert cli.json("spend", env=release)["total"]["input_tokens"] == 820

    cli.spawn("-c", RESPONSES, "third", program=PYTHON).finish()
    spend = cli.json("spend", "--by", "label:team", "--by", "source")
    assert [(row["keys"], row["usage"]["input_tokens"]) for row in spend["rows"]] == [
        ([team, "recorder"], tokens)
        for team, tokens in (("first", 410), ("second", 10), ("third", 10))
    ]
    assert (spend["total"]["cost_usd"], spend["unpriced"]) == ("0.0018", ["no-such-model"])
    assert cli.json("ledger", "verify")["runs"] == 3
