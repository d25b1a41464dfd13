"""The benchmark still runs, at small sizes, and its checks of the totals hold. Nothing is timed."""

import json
import subprocess
import sys

import pytest

from bench import agents, features, ledger
from bench.projects import ROOT


def run_module(*arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout


def test_all_its_parts_can_be_imported():
    assert "--rounds" in run_module("bench", "--help")


@pytest.mark.parametrize("workload", ["chain", "runs", "resume"])
def test_our_side_of_the_comparison(workload):
    assert json.loads(run_module("bench.ours", workload, "40"))["workload"] == workload


@pytest.mark.parametrize("scenario", features.SCENARIOS)
def test_a_feature(scenario):
    rows = features.measured(scenario, 3)
    assert rows and all(figures.megabytes for figures in rows.values())


def test_a_feature_through_servers(postgres):
    rows = features.measured(features._fan_out, 3, postgres)
    assert [figures.client_seconds > 0 for figures in rows.values()] == [True] * 3


def test_agents(monkeypatch, capsys):
    monkeypatch.setattr(agents, "CASES", {"Two calls": agents.Case(2, "claude")})
    monkeypatch.setattr(agents, "FILES", 1)
    monkeypatch.setattr(agents, "AGENTS", [])
    agents.compare(1, None)
    assert "| Two calls |" in capsys.readouterr().out


async def test_the_ledger(tmp_path):
    urls = [f"sqlite:///{tmp_path}/{number}.db" for number in range(4)]
    assert "share_of_floor" in await ledger.record_events(urls[0], events=220)
    assert "ms_per_report" in await ledger.chatty_call(urls[1], reports=3)
    assert "spend_seconds" in await ledger.large_ledger(*urls[2:], responses=200)
