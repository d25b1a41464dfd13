"""Times runtally on the workloads of tests/tools/peer_bench.py, with its arguments and output.

The clock runs from a workflow file on disk to the stored totals, through the Python client and
both services. As for the peers, start-up and one warm-up run are not timed.
"""

import argparse
import asyncio
import json
import tempfile
import time
import uuid
from decimal import Decimal
from pathlib import Path

from bench.projects import environment, write_chain
from runtally.client import AsyncClient, read_workflow, status_name
from runtally_api.executor.v1.executor_pb2 import Run
from tests.support.cli import TOKEN, Cli

STEPS_PER_RUN = 10
RUNS_AT_ONCE = 32


def check(run: Run, responses: int) -> None:
    usage = run.metadata.usage
    found = (status_name(run), usage.input_tokens, usage.output_tokens, usage.cost_complete)
    right = ("completed", 40 * responses, 4 * responses, True)
    if found != right or Decimal(usage.cost_usd) != Decimal("0.00018") * responses:
        raise AssertionError(f"wrong total: {run}")


async def measure(
    client: AsyncClient, project: Path, workload: str, n: int, function: str
) -> float:
    length = STEPS_PER_RUN if workload == "runs" else n
    bodies = [f"call: bench.steps:{function}"] * length + ["call: bench.steps:last_step"]
    warm_up = write_chain(project, "warm", bodies)
    check(await client.start(warm_up, project=project, wait=True), length)
    # A new file, so that the timed run finds nothing of its own in a cache.
    path = write_chain(project, f"t{uuid.uuid4().hex[:4]}_", bodies)

    if workload == "resume":
        (gate := project / "closed").touch()
        failed = await client.start(path, str(gate), project=project, wait=True)
        gate.unlink()
    began = time.perf_counter()
    if workload == "resume":
        check(await client.resume(failed.run_id, wait=True), length)
        return time.perf_counter() - began
    files = read_workflow(path, project)
    remaining = iter(range(n if workload == "runs" else 1))

    async def start_one_after_another() -> None:
        for _ in remaining:
            check(await client.start(files, project=project, wait=True), length)

    await asyncio.gather(*[start_one_after_another() for _ in range(RUNS_AT_ONCE)])
    return time.perf_counter() - began


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["chain", "runs", "resume"])
    parser.add_argument("n", type=int)
    parser.add_argument("--postgres", metavar="URL", help="default: temporary SQLite files")
    parser.add_argument("--served", action="store_true", help="two servers; default: embedded")
    parser.add_argument("--function", default="work", help="of bench/steps.py")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Cli(Path(folder), environment(Path(folder))) as cli,
    ):
        client = AsyncClient("", "", home=cli.home, database_url=options.postgres)
        if options.served:
            accounting, executor = cli.serve(db=options.postgres)
            client = AsyncClient(executor.address, accounting.address, token=TOKEN)
        async with client:
            seconds = await measure(
                client, cli.project, options.workload, options.n, options.function
            )
    print(json.dumps({"peer": "runtally", "workload": options.workload, "seconds": seconds}))


if __name__ == "__main__":
    asyncio.run(main())
