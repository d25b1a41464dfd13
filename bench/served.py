"""Two server processes on PostgreSQL, called over TCP: watchers, idling and stops."""

import asyncio
import json
import tempfile
import time
from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from bench.features import WORK, chain_of, require
from bench.ours import check
from bench.projects import ROOT
from bench.timings import interleaved, median_and_spread, print_table
from runtally.client import AsyncClient, Client
from runtally_api.executor.v1.executor_pb2 import WorkflowFiles
from tests.support.cli import TOKEN, Cli
from tests.support.models import ModelServer, scrubbed_environment
from tests.support.postgres import Postgres
from tests.support.waiting import eventually

IDLE_SECONDS = 10


def compare(postgres: Postgres, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name, ModelServer() as models:
        folder = Path(name)
        env = scrubbed_environment(folder, models.url) | {"PYTHONPATH": str(ROOT)}
        with Cli(folder, env) as cli:
            servers = cli.serve(db=postgres.create_database())
            addresses = [server.address for server in reversed(servers)]
            rows = _idle({"Accounting": servers[0], "Executor": servers[1]})

            def through_client(work: Callable[[AsyncClient], Awaitable[float]]) -> float:
                with Client(*addresses, token=TOKEN) as client:
                    return client.call(work)

            works = {
                "A chain of 1,000 steps with 10 watchers, s": partial(_watched, 10),
                "The same with 100 watchers, s": partial(_watched, 100),
                "From `CancelRun` to the end of a Claude call, s": partial(_cancel, models),
                "Cost of 50 Claude responses of $0.03 under $0.10, $": _overshoot,
            }
            measures = {title: partial(through_client, work) for title, work in works.items()}
            rows += [[t, median_and_spread(s)] for t, s in interleaved(measures, rounds).items()]
    print_table(["Served on PostgreSQL, through the Python client", "Figure"], rows)


def _idle(servers: dict[str, Any]) -> list[list[str]]:
    processes = {name: psutil.Process(each.process.popen.pid) for name, each in servers.items()}
    for process in processes.values():
        process.cpu_percent(1)
    time.sleep(IDLE_SECONDS)
    return [
        [f"{name}, idle", f"{p.memory_info().rss / 2**20:.0f} MB, {p.cpu_percent():.1f}% of a core"]
        for name, p in processes.items()
    ]


def _files(nodes: list[dict[str, Any]]) -> WorkflowFiles:
    return WorkflowFiles(files={"timed.yaml": json.dumps({"name": "timed", "nodes": nodes})})


def _claude(directive: str) -> WorkflowFiles:
    return _files([{"id": "a", "model": "claude-sonnet-4-6", "prompt": f"[[model {directive}]]"}])


async def _watched(watchers: int, client: AsyncClient) -> float:
    async def watch() -> None:
        updates = [update async for update in client.watch(run.run_id)]
        seen = [event.sequence for update in updates for event in update.events]
        require(len(seen) > 2000 and seen == list(range(1, len(seen) + 1)), "events are missing")
        check(updates[-1].run, 1000)

    began = time.perf_counter()
    run = await client.start(_files(chain_of(WORK, 1000)))
    await asyncio.gather(*[watch() for _ in range(watchers)])
    return time.perf_counter() - began


async def _cancel(models: ModelServer, client: AsyncClient) -> float:
    tag = str(time.time_ns())
    run = await client.start(_claude(f"tag={tag} hang=1"), empty=True)
    await eventually(lambda: models.in_state("hanging", tag))
    began = time.perf_counter()
    await client.cancel(run.run_id, wait=True)
    return time.perf_counter() - began


async def _overshoot(client: AsyncClient) -> float:
    files = _claude("in=5000 out=1000 tools=49 delay_ms=250")
    run = await client.start(files, max_cost_usd="0.10", wait=True, empty=True)
    return float(Decimal(run.metadata.usage.cost_usd))
