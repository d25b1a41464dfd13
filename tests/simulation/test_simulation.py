"""A quick share of `make simulate`. It runs in a process of its own, whose clocks it replaces."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.rules import LOST, REPAID, SHORT, STALE


def simulate(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "tests.simulation", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


def test_the_first_seeds_find_nothing():
    result = simulate("--seeds", 60)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) faults", result.stdout)[1]) >= 600
    for kind in ("crash", "freeze", "clock jump", "database restored", "edit", "second answer"):
        assert kind in result.stdout


def test_a_seed_replays_exactly_in_another_process_and_after_other_seeds():
    def trace(first):
        printed = simulate("--trace", "--first", first, "--seeds", 12 - first).stdout
        return printed[printed.index("Seed 4\n") : printed.index(" seeds: ")].splitlines()[:-1]

    alone = trace(4)
    assert len(alone) > 500
    assert trace(1) == alone


@pytest.mark.parametrize(
    ("fault", "favoured", "rules"),
    [
        ("answers-go-to-any-question", "second answer", {STALE}),
        ("skips-hide-results", "failed node", {REPAID}),
        ("sub-runs-ignore-new-inputs", "failed node", {STALE}),
        ("invocation-numbers-are-reused", "executor database restored", {SHORT, LOST, REPAID}),
        ("lost-events-go-unnoticed", "accounting database restored", {SHORT}),
    ],
)
def test_an_old_fault_is_caught_when_it_is_put_back(fault, favoured, rules):
    """It searches, because any change to the product changes what happens in a seed."""
    mix = ["--favour", favoured, "--favour", "resume at a pause"]
    result = simulate("--put-back", fault, *mix, "--seeds", 500, "--stop")
    broken = re.search(r"FAILED in 1 seeds: (.*): \[(\d+)\]", result.stdout)
    assert broken, result.stdout + result.stderr
    assert broken[1] in rules, result.stdout
    assert simulate("--replay", broken[2], *mix).returncode == 0
