"""RecordEvents beside the first release's, and the intake of imported sessions.

Each measurement is a process of its own, and the two versions take turns.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from bench.ledger import MODELS, MONTH_SECONDS, _check, _ledger, _requests, _run, _send
from bench.projects import ROOT
from bench.timings import print_table, rounded
from runtally_api.accounting.v1.accounting_pb2 import RecordEventsRequest
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest
from service_kit.database import sqlite_url

RELEASE = "2a30dd6"
# About as many as 3 GB of logs hold.
IMPORTED_RESPONSES = 260_000
PACKAGES = ["accounting_service", "executor_service", "runtally", "service_kit", "protos"]
WORKLOADS = {"scripts": "Nodes with no provider's id", "agents": "Each with an id and a session"}
RESPONSES_PER_SESSION = 40


def _runs(responses: int, with_ids: bool) -> Iterator[Event]:
    for _ in range(responses // 10):
        for event in _run(uuid.uuid4().hex, 10):
            if with_ids and event.HasField("node_completed"):
                event.node_completed.responses[0].response_id = f"msg_{uuid.uuid4().hex}"
                event.node_completed.session_id = str(uuid.uuid4())
            yield event


def _sessions(responses: int) -> Iterator[RecordEventsRequest]:
    """As an import sends them: spread over a month, with a response every 15 seconds."""
    chance, request = random.Random(0), RecordEventsRequest()
    for number in range(responses // RESPONSES_PER_SESSION):
        event, start = request.events.add(), chance.randrange(*MONTH_SECONDS)
        event.time.seconds, observed = start, event.session_observed
        observed.session_id, observed.source = str(uuid.uuid4()), "claude-code"
        observed.project, observed.user = f"/home/dev/project-{number % 5}", "dev"
        observed.labels["branch"] = "main"
        for step in range(RESPONSES_PER_SESSION):
            name = uuid.uuid4().hex[:24]
            usage = observed.responses.add(response_id=f"msg_{name}", aliases=[f"req_{name}"])
            usage.model, usage.time.seconds = MODELS[number % 3], start + 15 * step
            usage.input_tokens, usage.output_tokens, usage.reasoning_tokens = 40, 4, 1
            usage.cache_read_tokens = usage.cache_write_tokens = usage.cache_write_1h_tokens = 0
        if len(request.events) * RESPONSES_PER_SESSION >= 8000:
            yield request
            request = RecordEventsRequest()
    if request.events:
        yield request


async def measure(database_url: str, workload: str, responses: int) -> dict[str, float]:
    if workload == "sessions":
        requests = list(_sessions(responses))
    else:
        requests = list(_requests(_runs(responses, workload == "agents")))
    async with _ledger(database_url) as ledger:
        await _send(ledger, _requests(_run(uuid.uuid4().hex, 1)))  # Loads the prices.
        started, cpu_started = time.perf_counter(), time.process_time()
        await _send(ledger, requests)
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        _check((await ledger.GetSpend(GetSpendRequest())).total, responses + 1)
    return {"seconds": seconds, "cpu_seconds": cpu_seconds}


def _in_a_process(code: Path, *arguments: object) -> Any:
    """`code` holds the packages that are measured. The benchmark is always this one."""
    program = (
        "import asyncio, json, sys; from bench.intake import measure; "
        "from runtally import garbage; garbage.collect_new_objects_only(); "
        "print(json.dumps(asyncio.run(measure(*json.loads(sys.argv[1])))))"
    )
    path = os.pathsep.join(map(str, (code, code / "protos", ROOT)))
    command = [sys.executable, "-P", "-c", program, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path}))


def compare(postgres: Any, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, *PACKAGES], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        files = (sqlite_url(Path(folder, f"{number}.db")) for number in count())
        rows = []
        for name, new in (("SQLite", files.__next__), ("PostgreSQL", postgres.create_database)):
            for workload, title in WORKLOADS.items():
                turns = [
                    [_in_a_process(code, new(), workload, 20_000) for code in (Path(folder), ROOT)]
                    for _ in range(rounds)
                ]
                shares = (
                    statistics.median(then[clock] / now[clock] for then, now in turns)
                    for clock in ("seconds", "cpu_seconds")
                )
                rows.append([f"{title}, {name}", *map(rounded, shares)])
        print_table([f"Speed as a share of {RELEASE}'s", "By the clock", "By CPU"], rows)
        imported = _in_a_process(ROOT, next(files), "sessions", IMPORTED_RESPONSES)
        row = [f"{IMPORTED_RESPONSES:,} responses, SQLite", *map(rounded, imported.values())]
        print_table(["Imported sessions", "Seconds", "CPU seconds"], [row])
