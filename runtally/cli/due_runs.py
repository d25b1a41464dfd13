"""`resume --due`: goes on with every run whose time or event has come."""

import asyncio
import sys
from functools import partial

from runtally.cli import exit_status
from runtally.cli.background import set_off_in_background
from runtally.cli.interrupts import interruptions, unless_interrupted
from runtally.cli.manner import Manner
from runtally.cli.output import emit, emit_json, tell
from runtally.client import AsyncClient, status_name
from runtally.client.waiting import Claim, Waiter
from runtally.reports.run_json import run_header_json
from runtally.reports.run_table import run_table
from runtally_api.executor.v1.executor_pb2 import Run


async def resume_due(client: AsyncClient, manner: Manner) -> int:
    """Each is followed to its end or its next pause, from which a later call takes it."""
    due = [
        run.run_id
        for run in await client.list(due=True, limit=sys.maxsize)
        if not Waiter(client, run.run_id, Claim.PASSER_BY).is_outranked()
    ]
    runs: list[Run] = []
    with interruptions() as interrupted:
        for run_id in reversed(due):
            if interrupted.is_set():
                break
            if manner.detach and client.embedded:
                waking = partial(_wake, run_id=run_id)
                runs.append(await set_off_in_background(client, waking, Claim.PASSER_BY))
            else:
                runs += await client.wake(run_id)
        if not manner.detach:
            ending = asyncio.gather(*(client.wait(run.run_id) for run in runs))
            if await unless_interrupted(asyncio.shield(ending), interrupted) is None:
                if not client.services.drain:
                    return exit_status.INTERRUPTED
                await client.services.drain(0)
            runs = await ending
    if manner.as_json:
        emit_json([run_header_json(run) for run in runs])
    elif runs:
        emit(run_table(runs, {}))
    elif sys.stderr.isatty() and not manner.quiet:  # Cron would mail it.
        tell("No run is due.")
    statuses = {exit_status.of_run(status_name(run), run.outcome) for run in runs}
    if exit_status.FAILED in statuses:
        return exit_status.FAILED
    return exit_status.PAUSED if interrupted.is_set() else exit_status.OK


async def _wake(client: AsyncClient, run_id: str) -> Run:
    await client.wake(run_id)
    return (await client.get(run_id, run_only=True)).run
