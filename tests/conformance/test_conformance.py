"""Each folder here is a project, with the result that Archon gave for it in expect.json."""

import json
import shutil
from pathlib import Path

import pytest

CASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expect.json"))
ENDED = ("completed", "failed", "skipped")


def test_the_cases_are_found():
    assert len(CASES) >= 19


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_ends_as_recorded(case, cli):
    expected = json.loads((case / "expect.json").read_text())
    shutil.copytree(case, cli.project, dirs_exist_ok=True)
    cli.make_repository()

    start = ("run", expected["workflow"], expected["message"], "--no-worktree", "--json")
    finished = cli(*start, status=None)
    if expected.get("invalid"):
        assert f"{expected['workflow']}.yaml:" in finished.expect(2).stderr
        assert cli.json("runs") == []
        return
    for step in expected["steps"][1:]:
        finished = cli(step, finished.expect(1).json["run_id"], "--json", status=None)

    run = finished.expect(0 if expected["status"] == "completed" else 1).json
    assert run["status"] == expected["status"]
    assert {
        name: {"state": node["state"], "output": node["output"]}
        for name, node in run["nodes"].items()
        if node["state"] in ENDED
    } == expected["nodes"]
