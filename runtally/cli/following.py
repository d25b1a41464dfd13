"""Stays with a run until it ends or pauses: progress, Ctrl-C, and questions at gates."""

import asyncio
import os
import sys
from collections.abc import Awaitable
from dataclasses import dataclass

import click

from runtally.cli import exit_status
from runtally.cli.endings import print_run, still_running
from runtally.cli.interrupts import interruptions
from runtally.cli.output import tell
from runtally.cli.plain_view import PlainView
from runtally.cli.progress import Progress
from runtally.client import AsyncClient, is_active
from runtally.reports.plain_text import one_line
from runtally_api.executor.v1.executor_pb2 import RUN_STATUS_PAUSED, Gate, Run

# A shorter run is over before a view could be read, and saves importing rich.
_SECONDS_BEFORE_DRAWING = 0.15
_LATER = "later"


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
        answer = None if interrupted.is_set() or manner.as_json else _ask_at_gate(run)
        if answer is None:
            break
        setting_off = client.decide(run.run_id, *answer)
    if is_active(run) and not manner.detach:
        return await leave(client, run, manner.as_json)
    status = await print_run(client, run.run_id, manner.as_json)
    return exit_status.OK if manner.detach else exit_status.of_run(status)


async def follow(
    client: AsyncClient, run: Run, interrupted: asyncio.Event, *, quiet: bool, ours: bool
) -> Run:
    """Returns the run as it ended. Interrupted, it pauses an embedded run that is `ours`."""
    if not quiet:
        tell(one_line(f"Run {run.run_id} ({run.workflow})"))
    watching = asyncio.create_task(client.wait(run.run_id) if quiet else _watch(client, run))
    waking = asyncio.create_task(interrupted.wait())
    try:
        await asyncio.wait([watching, waking], return_when=asyncio.FIRST_COMPLETED)
        if watching.done():
            return watching.result()
        if not (ours and client.services.drain):
            return run
        tell("Pausing the run. Press Ctrl-C again to leave at once.")
        await client.services.drain(0)
        return await watching
    finally:
        waking.cancel()
        watching.cancel()
        await asyncio.wait([watching])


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
        async for update in client.watch(run.run_id, after=(run.invocation, 0)):
            view.show(update)
        return progress.run
    progress = Progress(run, [node.node_id for node in (await client.get(run.run_id)).nodes])
    drawing = asyncio.create_task(_draw(progress))
    try:
        async for update in client.watch(run.run_id):
            progress.apply_header(update)
            for event in update.events:
                progress.apply(event)
        return progress.run
    finally:
        drawing.cancel()
        await asyncio.wait([drawing])


async def _draw(progress: Progress) -> None:
    await asyncio.sleep(_SECONDS_BEFORE_DRAWING)
    from runtally.cli.live_view import draw_until_cancelled

    await draw_until_cancelled(progress)


def _ask_at_gate(run: Run) -> tuple[str, str] | None:
    """The decision and comment of a person at the terminal, if there is one and they give it."""
    at_gate = run.status == RUN_STATUS_PAUSED and run.HasField("gate")
    if not (at_gate and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    try:
        return _ask(run.gate)
    except click.Abort:
        tell("")
        return None


def _ask(gate: Gate) -> tuple[str, str] | None:
    tell(f"\n{gate.node_id} asks:\n{gate.message}\n")
    choices = {one_line(decision): decision for decision in gate.decisions}
    answer = click.prompt(
        "Decision",
        type=click.Choice(list(dict.fromkeys([*choices, _LATER]))),
        default=_LATER,
        err=True,
    )
    if answer not in choices:
        return None
    return choices[answer], click.prompt("Comment", default="", show_default=False, err=True)
