"""runtally beside DBOS and LangGraph: the same work, each measurement in a fresh process."""

import json
import subprocess
import sys
from functools import partial
from itertools import product
from statistics import median

from bench.projects import ROOT
from bench.timings import interleaved, median_and_spread, print_table
from tests.support.postgres import Postgres

PEERS_ENVIRONMENT = ROOT / ".tools" / "peers"
PEERS = {"dbos": "DBOS", "langgraph": "LangGraph"}
OURS = {
    "Embedded": [],
    "Served": ["--served"],
    "Served, `async def`": ["--served", "--function", "async_work"],
}
PACKAGES = ["dbos", "langgraph", "langgraph-checkpoint-sqlite", "langgraph-checkpoint-postgres"]
# Its title, its size, and how many steps are timed.
WORKLOADS = {
    "chain": ("A chain of 1,000 steps, steps/s", 1000, 1000),
    "runs": ("320 runs of 10 steps, 32 at once, steps/s", 320, 3200),
    "resume": ("Resume after 1,000 steps, ms", 1000, 0),
}


def compare(postgres: Postgres, rounds: int) -> None:
    _install_peers()
    stores = {"SQLite": None, "PostgreSQL": postgres}
    tools = [*OURS, *PEERS]
    measures = {
        (workload, store, tool): partial(_seconds, tool, workload, stores[store])
        for workload, store, tool in product(WORKLOADS, stores, tools)
    }
    seconds = interleaved(measures, rounds)
    rows = []
    for (workload, (title, _, steps)), store in product(WORKLOADS.items(), stores):
        times = {tool: seconds[workload, store, tool] for tool in tools}
        # LangGraph's resume restores one small state, not each step's result.
        best = min(median(times[peer]) for peer in (PEERS if steps else ["dbos"]))
        row = [title, store]
        for tool, samples in times.items():
            cell = median_and_spread(steps / one if steps else one * 1000 for one in samples)
            row.append(f"{cell}, **{best / median(samples):.1f}x**" if tool in OURS else cell)
        rows.append(row)
    print_table(["Work", "Database", *OURS, *PEERS.values()], rows)


def _install_peers() -> None:
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run(
        [*uv, "venv", "--allow-existing", "-p", sys.executable, PEERS_ENVIRONMENT], check=True
    )
    install = [*uv, "pip", "install", "--compile-bytecode", "-p", str(PEERS_ENVIRONMENT)]
    subprocess.run([*install, *PACKAGES, "psycopg[binary]"], check=True)


def _seconds(tool: str, workload: str, postgres: Postgres | None) -> float:
    command = [sys.executable, "-m", "bench.ours", *OURS.get(tool, ())]
    if tool in PEERS:
        command = [f"{PEERS_ENVIRONMENT}/bin/python", "tests/tools/peer_bench.py", tool]
    command += [workload, str(WORKLOADS[workload][1])]
    url = postgres.create_database() if postgres else None
    done = subprocess.run(
        command + ["--postgres", url] * bool(url), cwd=ROOT, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{tool} failed on {workload}:\n{done.stderr}")
    if postgres:
        postgres.drop_database(url)
    return float(json.loads(done.stdout)["seconds"])
