"""`python -m tests.chaos` runs replicas through faults; `soak` runs them steadily instead."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.soak import soak
from tests.chaos.storm import TAKEOVER_LIMIT_SECONDS, describe, storm

_EXAMPLES_SHOWN = 5


def _storm(folder, options):
    def on_fault(number, name):
        print(f"{time.strftime('%X')} fault {number}: {name.replace('_', ' ')}", file=sys.stderr)

    aftermath = storm(
        folder, seed=options.seed, runs=options.runs, faults=options.faults, on_fault=on_fault
    )
    slow = [f"{s:.2f} s" for s in aftermath.takeover_seconds if s > TAKEOVER_LIMIT_SECONDS]
    late = {"takeover_comes_within_the_lease_and_2_s": slow} if slow else {}
    return describe(aftermath), aftermath.violations | late


def _soak(folder, options):
    return soak(folder, seed=options.seed, seconds=options.seconds, runs_per_second=options.rate)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("mode", nargs="?", choices=["faults", "soak"], default="faults")
    parser.add_argument("--seed", type=int, default=1, help="decides the order of runs and faults")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=600, help="the length of a soak")
    parser.add_argument("--rate", type=float, default=3, help="runs a second in a soak")
    options = parser.parse_args()
    if min(options.runs, options.faults, options.rate) <= 0 or options.seconds * options.rate < 30:
        parser.error("give at least one run and one fault, and a soak of at least 30 runs")

    folder, began = Path(tempfile.mkdtemp(prefix="runtally-chaos-")), time.monotonic()
    print(f"The servers' logs are in {folder}, which is kept if a check fails.", file=sys.stderr)
    lines, violations = (_soak if options.mode == "soak" else _storm)(folder, options)
    print(f"seed {options.seed}, {time.monotonic() - began:.0f} s", *lines, sep="\n")
    for name, found in violations.items():
        print(f"FAILED {len(found)} times: {name.replace('_', ' ')}")
        print(*(f"  {text}" for text in found[:_EXAMPLES_SHOWN]), sep="\n")
    if violations:
        sys.exit(1)
    print("Every check passed.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
