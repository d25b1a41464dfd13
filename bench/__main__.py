"""Prints the tables of docs/performance.md. A wrong total ends it with an error."""

import argparse
import asyncio
import tempfile
from collections import defaultdict
from itertools import count
from pathlib import Path

from bench import (
    agents,
    commands,
    dashboard,
    features,
    intake,
    interruptions,
    ledger,
    peers,
    questions,
    served,
    sessions,
    snapshots,
    waiting,
)
from bench.timings import median_and_spread, print_table, rounded
from runtally import garbage
from service_kit.database import sqlite_url
from tests.support.postgres import Postgres, find_postgres

LEDGER_ROWS = {
    "events_per_second": "`RecordEvents`, events/s",
    "floor_events_per_second": "Floor: a bare stream into a bare insert, events/s",
    "share_of_floor": "`RecordEvents` as a share of that floor",
    "ms_per_report": "A request of one usage report, with a commit of its own, ms",
    "spend_seconds": "A month of `spend` over 1 million responses, slowest grouping and zone, s",
    "run_totals_ms": "One run's totals among 1 million responses, ms",
    "run_totals_ms_on_a_tenth": "The same among 100,000, ms",
    "check_budget_ms": "A check of a run's and a monthly budget among 1 million, ms",
}


def time_ledger(postgres: Postgres, rounds: int) -> None:
    garbage.collect_new_objects_only()  # As `runtally serve` does.
    cells: dict[str, list[str]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        files = (sqlite_url(Path(folder, f"{number}.db")) for number in count())
        for new_database in (files.__next__, postgres.create_database):
            for measure in (ledger.record_events, ledger.chatty_call):
                samples = [asyncio.run(measure(new_database())) for _ in range(rounds)]
                for key in samples[0]:
                    cells[key].append(median_and_spread(sample[key] for sample in samples))
            large = ledger.large_ledger(new_database(), new_database())
            for key, value in asyncio.run(large).items():
                cells[key].append(rounded(value))
    rows = [[title, *cells[key]] for key, title in LEDGER_ROWS.items()]
    print_table(["Accounting", "SQLite", "PostgreSQL"], rows)


PARTS = {
    "interruptions": lambda _postgres, _rounds: interruptions.compare(),
    "peers": peers.compare,
    "commands": lambda _postgres, rounds: commands.compare(rounds),
    "snapshots": lambda _postgres, rounds: snapshots.compare(rounds),
    "ledger": time_ledger,
    "intake": intake.compare,
    "questions": lambda postgres, _rounds: questions.compare(postgres),
    "sessions": lambda _postgres, rounds: sessions.compare(rounds),
    "served": served.compare,
    "waiting": waiting.compare,
    "dashboard": dashboard.compare,
    "features": lambda postgres, _rounds: features.compare(postgres),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", choices=["agents", *PARTS], action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--archon", type=Path, help="a checkout, installed with bun, for `agents`")
    options = parser.parse_args()
    parts = {"agents": lambda _postgres, rounds: agents.compare(rounds, options.archon), **PARTS}
    if not find_postgres():
        parser.error("the benchmark needs PostgreSQL's server programs; install `postgresql`")
    with Postgres() as postgres:
        for part in options.only or parts:
            parts[part](postgres, options.rounds)


if __name__ == "__main__":
    main()
