"""Stays with a run until it ends or pauses: progress, Ctrl-C, and questions at gates."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass

from runtally.cli import exit_status
from runtally.cli.endings import print_run, still_running
from runtally.cli.gate_prompt import ask, can_ask
from runtally.cli.interrupts import interruptions, unless_interrupted
from runtally.cli.output import tell
from runtally.cli.plain_view import PlainView
from runtally.cli.progress import Progress
from runtally.client import AsyncClient, is_active, rpc_errors, status_name
from runtally.client.connections import Patience
from runtally.reports.plain_text import one_line
from runtally.reports.run_view import starting_point
from runtally_api.executor.v1.executor_pb2 import Run, WatchRunResponse
from service_kit.errors import Unavailable

# A shorter run is over before a view could be read, and saves importing rich.
_SECONDS_BEFORE_DRAWING = 0.15
_SECONDS_TO_READ_THE_END = 15


@dataclass(frozen=True)
class Manner:
    as_json: bool
    quiet: bool = False
    detach: bool = False


async def see_through(client: AsyncClient, setting_off: Awaitable[Run], manner: Manner) -> int:
    """Set a run going, follow it and print how it ended. Returns the exit status."""
    while True:
        with interruptions() as interrupted:
            run = await setting_off
            if not manner.detach:
                run = await follow(client, run, interrupted, quiet=manner.quiet, ours=True)
            answer = None
            if not (manner.as_json or interrupted.is_set()) and can_ask(run):
                answer = await unless_interrupted(ask(run.gate), interrupted)
        if answer is None:
            break
        setting_off = client.decide(run.run_id, *answer, gate_id=run.gate.gate_id)
    if is_active(run) and not manner.detach:
        return await leave(client, run, manner.as_json)
    await print_followed(client, run, manner.as_json)
    return exit_status.OK if manner.detach else exit_status.of_run(status_name(run), run.outcome)


async def follow(
    client: AsyncClient, run: Run, interrupted: asyncio.Event, *, quiet: bool, ours: bool
) -> Run:
    """Returns the run as it ended. Interrupted, it pauses an embedded run that is `ours`."""
    if not quiet:
        tell(one_line(f"Run {run.run_id} ({run.workflow})"))
    watching = asyncio.create_task(client.wait(run.run_id) if quiet else _watch(client, run))
    try:
        if ended := await unless_interrupted(asyncio.shield(watching), interrupted):
            return ended
        if not (ours and client.services.drain):
            return run
        tell("Pausing the run. Ctrl-C now leaves at once.")
        await client.services.drain(0)
        return await watching
    finally:
        watching.cancel()
        await asyncio.wait([watching])


async def print_followed(client: AsyncClient, run: Run, as_json: bool) -> None:
    """A server that restarts just as the run ends must not make it look failed."""
    patience = Patience(client.services, _SECONDS_TO_READ_THE_END)
    while True:
        try:
            with rpc_errors():
                await print_run(client, run.run_id, as_json)
            return
        except Unavailable as error:
            try:
                await patience.wait_or_raise(error)
            except Unavailable:
                tell(one_line(f"Run {run.run_id} is {status_name(run)}, but cannot be shown."))
                raise


async def leave(client: AsyncClient, run: Run, as_json: bool) -> int:
    """Stop following a run that goes on without us."""
    tell("\n".join(still_running(run)))
    if as_json:
        await print_run(client, run.run_id, as_json)
    return exit_status.INTERRUPTED


async def _watch(client: AsyncClient, run: Run) -> Run:
    if not sys.stderr.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        progress = Progress(run)
        view = PlainView(progress)
        async for update in _telling_start(client.watch(run.run_id, after=(run.invocation, 0))):
            view.show(update)
        return progress.run
    progress = Progress(run, [node.node_id for node in (await client.get(run.run_id)).nodes])
    drawing = asyncio.create_task(_draw(progress))
    try:
        async for update in _telling_start(client.watch(run.run_id)):
            progress.apply_header(update)
            for event in update.events:
                progress.apply(event)
        return progress.run
    finally:
        drawing.cancel()
        await asyncio.wait([drawing])


async def _telling_start(
    updates: AsyncIterator[WatchRunResponse],
) -> AsyncIterator[WatchRunResponse]:
    """Passes the updates on, and names the run's starting commit once that is known."""
    point = ""
    async for update in updates:
        if not point and (point := starting_point(update.run)):
            tell(one_line(f"Started from {point}"))
        yield update


async def _draw(progress: Progress) -> None:
    await asyncio.sleep(_SECONDS_BEFORE_DRAWING)
    from runtally.cli.live_view import draw_until_cancelled

    await draw_until_cancelled(progress)
