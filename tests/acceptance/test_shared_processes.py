"""Nodes that share an agent's process and session are still each their own."""

import json
import re
from pathlib import Path

from tests.support.calls import directive, processes_with
from tests.support.runs import bash, once, write_workflow
from tests.support.waiting import wait_until


def test_a_crash_and_a_fork_in_a_chain_of_claude_nodes(cli, model_server):
    def node(name, after, **script):
        prompt = f"Node {name}. {directive(tag=name, say=name, **script)}"
        return {"id": name, "prompt": prompt, "depends_on": after}

    began = cli.project / "began"
    slow = node("c", ["b"], tools=1, run=once("c", f"touch {began}; sleep 300"))
    write_workflow(cli, "w", node("a", []), node("b", ["a"]), slow, provider="claude")
    process = cli.spawn("run", "w", env={"RUN": str(cli.project)})
    wait_until(began.exists)
    process.kill()
    wait_until(lambda: not processes_with("RUN", str(cli.project)))

    run = cli.json("resume", "last")
    assert [run["nodes"][name]["output"].split()[-1] for name in "abc"] == ["a", "b", "c"]
    assert [len(model_server.requests(name)) for name in "ab"] == [1, 1]
    assert not list(cli.home.rglob("*.program"))

    fork = cli.json("fork", run["run_id"], "--from", "b")
    sessions = Path(cli.env["HOME"], ".claude")
    (transcript,) = sessions.rglob(f"{fork['nodes']['b']['session_id']}.jsonl")
    lines = map(json.loads, transcript.read_text().splitlines())
    prompts = " ".join(line["message"]["content"] for line in lines if line.get("promptSource"))
    assert re.findall(r"Node (\w)\.", prompts) in (["a", "b"], ["a", "b", "c"])

    cli("import", "claude", sessions, "--once")
    rows = cli.json("spend", "--by", "session")["rows"]
    assert sum(row["usage"]["input_tokens"] for row in rows) == model_server.billed()[0]
    assert not any("#" in row["key"] for row in rows)


def test_a_takeover_remembers_a_model_that_reported_nothing(cli, model_server):
    def node(name, after, **script):
        return {"id": name, "prompt": directive(**script), "depends_on": after}

    began = cli.project / "began"
    pause = bash("pause", once("pause", f"touch {began}; sleep 300"), on_uncertain="rerun")
    nodes = node("a", [], usage="none"), pause | {"depends_on": ["a"]}, node("b", ["pause"])
    write_workflow(cli, "w", *nodes, provider="anthropic", model="claude-sonnet-4-6")
    _, executor = cli.serve("--lease-seconds", 5)
    cli("run", "w", "--max-tokens", 100, "--detach", "--empty")
    wait_until(began.exists)
    executor.kill()
    executor.start()

    run = wait_until(lambda: (run := cli.json("show", "last"))["error"] and run)

    assert "reported no usage" in run["error"] and len(model_server.requests()) == 1
