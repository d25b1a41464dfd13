"""Stays with a run until it ends or needs a person: progress, waits, Ctrl-C and questions."""

import asyncio
import os
import sys
from collections.abc import Callable

from runtally.cli import exit_status
from runtally.cli.background import SetOff, set_off_in_background
from runtally.cli.endings import print_run, still_running, waiting_lines
from runtally.cli.gate_prompt import ask, can_ask
from runtally.cli.interrupts import interruptions, unless_interrupted
from runtally.cli.manner import Manner
from runtally.cli.output import tell
from runtally.cli.plain_view import PlainView
from runtally.cli.progress import Progress
from runtally.client import AsyncClient, is_active, status_name
from runtally.client.connections import Patience
from runtally.client.waiting import Claim, Waiter, goes_on_by_itself
from runtally.reports.plain_text import one_line
from runtally.reports.run_view import starting_point
from runtally_api.executor.v1.executor_pb2 import RUN_STATUS_RUNNING, Run, WatchRunResponse
from service_kit.errors import Unavailable

# A shorter run is over before a view could be read, and saves importing rich.
_SECONDS_BEFORE_DRAWING = 0.15
_SECONDS_TO_READ_THE_END = 15
_SECONDS_TO_NOTICE_A_PAUSE = 0.3


async def see_through(
    client: AsyncClient, set_off: SetOff, manner: Manner, claim: Claim = Claim.STARTER
) -> int:
    """Set a run going, follow it and print how it ended. Returns the exit status."""
    with interruptions() as interrupted:
        if manner.detach and client.embedded:
            run = await set_off_in_background(client, set_off, claim)
        else:
            run = await set_off(client)
        if not manner.detach:
            run = await _Follower(client, run, manner, claim, interrupted).follow()
    if is_active(run) and not manner.detach:
        # Interrupted, and the run goes on without us.
        tell("\n".join(still_running(run)))
        if manner.as_json:
            await print_run(client, run.run_id, as_json=True)
        return exit_status.INTERRUPTED
    await _print_patiently(client, run, manner.as_json)
    if claim is Claim.WATCHER and interrupted.is_set():
        return exit_status.INTERRUPTED
    return exit_status.OK if manner.detach else exit_status.of_run(status_name(run), run.outcome)


class _Follower:
    def __init__(
        self,
        client: AsyncClient,
        run: Run,
        manner: Manner,
        claim: Claim,
        interrupted: asyncio.Event,
    ) -> None:
        self._client = client
        self._manner = manner
        self._interrupted = interrupted
        self._waiter = Waiter(client, run.run_id, claim)
        self._may_ask = not manner.as_json and claim is not Claim.WATCHER
        self._is_live = sys.stderr.isatty() and not (
            os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        )
        self._progress = Progress(run)
        # The live view shows what earlier invocations completed. Plain lines tell only the news.
        current = run.invocation + (run.status != RUN_STATUS_RUNNING)
        self._after = (0, 0) if self._is_live else (current, 0)
        self._has_told_start = False

    async def follow(self) -> Run:
        """Returns the run as we leave it. An interruption pauses what runs in this process."""
        run = self._progress.run
        with self._waiter:
            if is_active(run) or self._stays_through(run):
                self._tell(one_line(f"Run {run.run_id} ({run.workflow})"))
            if is_active(run):
                run = await self._while_active(run)
            while not self._interrupted.is_set():
                moved = await unless_interrupted(self._after_pause(run), self._interrupted)
                if moved is None and not (self._interrupted.is_set() and self._client.embedded):
                    break
                # Even when interrupted, since we may have woken it at that very moment.
                run = await self._while_active(moved or run)
        return run

    def _stays_through(self, run: Run) -> bool:
        return goes_on_by_itself(run) and not self._manner.no_wait

    async def _after_pause(self, run: Run) -> Run | None:
        """The run once it has gone on. None if this command ends here."""
        if self._stays_through(run):
            if not run.pause.due:
                self._tell("\n".join(waiting_lines(run)))
            return await self._waiter.wait_out(run)
        if not (self._may_ask and can_ask(run)):
            return None
        # A deadline, another wait or another terminal may move the run on before the person does.
        moving = asyncio.create_task(self._waiter.wait_out(run))
        asking = asyncio.create_task(ask(run.gate))
        try:
            await asyncio.wait([moving, asking], return_when=asyncio.FIRST_COMPLETED)
        finally:
            moving.cancel()
            asking.cancel()
            await asyncio.wait([moving, asking])
        if asking.cancelled():
            return moving.result()
        if answer := asking.result():
            return await self._client.decide(run.run_id, *answer, gate_id=run.gate.gate_id)
        return None

    async def _while_active(self, run: Run) -> Run:
        client = self._client
        watching = asyncio.create_task(
            client.wait(run.run_id) if self._manner.quiet else self._show(run)
        )
        try:
            if ended := await unless_interrupted(asyncio.shield(watching), self._interrupted):
                return ended
            if not client.services.drain:  # A server goes on with it.
                return run
            if is_active(run):
                tell("Stopping. Ctrl-C now leaves at once.")
            await client.services.drain(0)
            await asyncio.wait([watching], timeout=_SECONDS_TO_NOTICE_A_PAUSE)
            if not watching.done():
                run = (await client.get(run.run_id, run_only=True)).run
                if is_active(run):
                    return run  # Another process has it.
            return await watching
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    async def _show(self, run: Run) -> Run:
        progress = self._progress
        if not self._is_live:
            return await self._watch(PlainView(progress).show)
        if not progress.nodes:
            nodes = (await self._client.get(run.run_id)).nodes
            progress = self._progress = Progress(run, [node.node_id for node in nodes])
        drawing = asyncio.create_task(_draw(progress))
        try:
            return await self._watch(progress.apply_update)
        finally:
            drawing.cancel()
            await asyncio.wait([drawing])

    async def _watch(self, show: Callable[[WatchRunResponse], None]) -> Run:
        async for update in self._client.watch(self._progress.run.run_id, after=self._after):
            if not self._has_told_start and (point := starting_point(update.run)):
                self._has_told_start = True
                tell(one_line(f"Started from {point}"))
            if update.events:
                self._after = (update.events[-1].invocation, update.events[-1].sequence)
            show(update)
        return self._progress.run

    def _tell(self, text: str) -> None:
        if not self._manner.quiet:
            tell(text)


async def _print_patiently(client: AsyncClient, run: Run, as_json: bool) -> None:
    """A server that restarts just as the run ends must not make it look failed."""
    patience = Patience(client.services, _SECONDS_TO_READ_THE_END)
    try:
        await patience.retry(lambda: print_run(client, run.run_id, as_json))
    except Unavailable:
        tell(one_line(f"Run {run.run_id} is {status_name(run)}, but cannot be shown."))
        raise


async def _draw(progress: Progress) -> None:
    await asyncio.sleep(_SECONDS_BEFORE_DRAWING)
    from runtally.cli.live_view import draw_until_cancelled

    await draw_until_cancelled(progress)
