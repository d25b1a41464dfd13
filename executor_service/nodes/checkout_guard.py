"""`mutates_checkout: false` on a node: it fails if the checkout changes while it runs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Attempt, Step, Work
from executor_service.graph.outcomes import Completed, Failed, Stopped

if TYPE_CHECKING:
    from executor_service.workspaces.snapshots import SnapshotStore

_PATHS_NAMED = 10


def guarding_the_checkout(work: Work) -> Work:
    async def run(step: Step, attempt: Attempt) -> Completed | Failed | Stopped:
        from executor_service.workspaces.git import find_checkout
        from executor_service.workspaces.snapshots import SnapshotStore

        checkout = await asyncio.to_thread(find_checkout, step.run.directory)
        if checkout is None:
            error = "`mutates_checkout: false` can be checked only in a git repository"
            return Failed(error, FailureKind.BROKEN_PROMISE)
        with TemporaryDirectory(prefix="runtally-") as scratch:
            store = SnapshotStore(Path(scratch), checkout)
            before = await store.take()
            outcome = await work.run(step, attempt)
            looking = asyncio.ensure_future(_violation(store, before.tree))
            try:
                return await asyncio.shield(looking) or outcome
            except asyncio.CancelledError:
                # The work is done, and a stop must not lose an answer that was paid for.
                return await looking or outcome

    return replace(work, run=run, guards_checkout=True)


async def _violation(store: SnapshotStore, before: str) -> Failed | None:
    after = (await store.take()).tree
    if after == before:
        return None
    paths = await store.changed_paths(before, after)
    more = f" and {len(paths) - _PATHS_NAMED} more" if len(paths) > _PATHS_NAMED else ""
    return Failed(
        "it has `mutates_checkout: false`, and these changed while it ran: "
        f"{', '.join(paths[:_PATHS_NAMED])}{more}",
        FailureKind.BROKEN_PROMISE,
    )


class CheckoutTurns:
    """Nodes that guard a checkout never run beside others, whose changes would fail them."""

    def __init__(self) -> None:
        # How many are at work, by whether they guard it.
        self._working = {True: 0, False: 0}
        self._freed = asyncio.Event()

    async def enter(self, guards: bool) -> None:
        while self._working[not guards]:
            self._freed.clear()
            await self._freed.wait()
        self._working[guards] += 1

    def leave(self, guards: bool) -> None:
        self._working[guards] -= 1
        if not self._working[guards]:
            self._freed.set()


class Turn(Struct):
    """One node's, for `async with`. Every step takes one, and a generator would cost far more."""

    turns: CheckoutTurns
    guards: bool

    def __aenter__(self) -> Awaitable[None]:
        return self.turns.enter(self.guards)

    async def __aexit__(self, *_: object) -> None:
        self.turns.leave(self.guards)


_TURNS: WeakValueDictionary[tuple[str, str], CheckoutTurns] = WeakValueDictionary()


def turns_in(directory: str, top_run_id: str) -> CheckoutTurns:
    """A run shares them with the sub-runs that work in its directory."""
    return _TURNS.setdefault((directory, top_run_id), CheckoutTurns())
