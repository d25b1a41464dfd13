"""Each folder here is a project, with the result that Archon gave for it in expect.json."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expect.json"))
ENDED = ("completed", "failed", "skipped")


def test_the_cases_are_found():
    assert len(CASES) >= 19


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_ends_as_recorded(case, tmp_path, scrubbed_env):
    expected = json.loads((case / "expect.json").read_text())
    project = shutil.copytree(case, tmp_path / "project")
    subprocess.run(["git", "init", "-q"], cwd=project, env=scrubbed_env, check=True)

    def runtally(*arguments):
        command = [sys.executable, "-m", "runtally", *arguments, "--json"]
        return subprocess.run(
            command, cwd=project, env=scrubbed_env, capture_output=True, text=True
        )

    finished = runtally("run", expected["workflow"], expected["message"], "--no-worktree")
    if expected.get("invalid"):
        assert finished.returncode == 2, finished.stderr
        assert f"{expected['workflow']}.yaml:" in finished.stderr
        assert json.loads(runtally("runs").stdout) == []
        return
    for step in expected["steps"][1:]:
        run = json.loads(finished.stdout)
        assert run["status"] == "failed"
        finished = runtally(step, run["run_id"])

    assert finished.returncode == (expected["status"] != "completed"), finished.stderr
    run = json.loads(finished.stdout)
    assert run["status"] == expected["status"]
    assert {
        name: {"state": node["state"], "output": node["output"]}
        for name, node in run["nodes"].items()
        if node["state"] in ENDED
    } == expected["nodes"]
