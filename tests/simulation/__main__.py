"""Runs the real executor and accounting through seeded faults, on a fake clock, store and network.

A seed replays exactly: `--replay SEED` prints all that happens in it.
"""

import argparse
import os
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import cache, partial

from tests.simulation.old_faults import OLD_FAULTS
from tests.simulation.seeds import player

_SEEDS_PER_BATCH = 50
_SEEDS_PER_PROGRESS_LINE = 250
_EXAMPLES_SHOWN = 5

# What keeps this process's player in place.
_in_place = ExitStack()


@cache
def _player(put_back):
    _in_place.enter_context(OLD_FAULTS.get(put_back, nullcontext)())
    return _in_place.enter_context(player())


def _play(options, seeds):
    playing, outcomes = _player(options.put_back), []
    for seed in seeds:
        outcomes.append(outcome := playing.play(seed, options.trace, options.favour))
        playing.tidy()
        for rule, _ in outcome.findings[:1]:
            print(f"Seed {seed} breaks the rule: {rule}", file=sys.stderr, flush=True)
        if options.stop and outcome.findings:
            break
    playing.tidy(thoroughly=True)
    return outcomes


def _outcomes(options):
    seeds = range(options.first, options.first + options.seeds)
    batches = [seeds[at : at + _SEEDS_PER_BATCH] for at in range(0, len(seeds), _SEEDS_PER_BATCH)]
    alone = len(batches) == 1 or options.processes == 1 or options.stop
    with _in_place if alone else ProcessPoolExecutor(options.processes) as pool:
        for outcomes in (map if alone else pool.map)(partial(_play, options), batches):
            yield from outcomes
            if options.stop and outcomes[-1].findings:
                return


def _report(outcomes, total):
    faults, counts, findings, seeds = Counter(), Counter(), defaultdict(dict), 0
    for outcome in outcomes:
        seeds += 1
        faults += outcome.faults
        counts += outcome.counts
        if outcome.trace:
            print(f"Seed {outcome.seed}", *outcome.trace, sep="\n")
        for rule, text in outcome.findings:
            findings[rule].setdefault(outcome.seed, text)
        if seeds % _SEEDS_PER_PROGRESS_LINE == 0:
            print(f"Played {seeds} of {total}, with {faults.total()} faults", file=sys.stderr)
    print(f"{seeds} seeds:", ", ".join(f"{n} {name}" for name, n in sorted(counts.items())))
    print(
        f"{faults.total()} faults:",
        *(f"{n:9} {name}" for name, n in faults.most_common()),
        sep="\n",
    )
    for rule, by_seed in findings.items():
        print(f"FAILED in {len(by_seed)} seeds: {rule}: {list(by_seed)[:20]}")
        for seed, text in list(by_seed.items())[:_EXAMPLES_SHOWN]:
            print(f"  seed {seed}: {text}")
    print(f"{sum(map(len, findings.values()))} findings")
    return not findings


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many seeds to play")
    parser.add_argument("--first", type=int, default=1, help="the first seed")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED", help="play one seed, with --trace")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    parser.add_argument("--stop", action="store_true", help="stop at the first finding")
    parser.add_argument(
        "--favour", action="append", default=[], metavar="FAULT", help="have it in every seed's mix"
    )
    parser.add_argument("--put-back", choices=OLD_FAULTS, help="an old fault, to see it caught")
    options = parser.parse_args()
    if options.replay is not None:
        options.first, options.seeds, options.trace = options.replay, 1, True
    if os.environ.get("PYTHONHASHSEED") != "0":
        # The order of a set of strings must be the same each time.
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    began = time.monotonic()
    passed = _report(_outcomes(options), options.seeds)
    print(f"It took {time.monotonic() - began:.0f} s.", file=sys.stderr)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
