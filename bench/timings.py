"""Repeated measurements, and the tables that show them."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")


def interleaved(measures: Mapping[K, Callable[[], float]], rounds: int) -> dict[K, list[float]]:
    """Each round takes every measurement once, so that a slow minute hits all alike."""
    samples: dict[K, list[float]] = defaultdict(list)
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for key, measure in measures.items():
            samples[key].append(measure())
    return samples


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def median_and_spread(samples: Iterable[float]) -> str:
    ordered = sorted(samples)
    return f"{rounded(statistics.median(ordered))} ({rounded(ordered[0])}-{rounded(ordered[-1])})"


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
