"""Runs that would change the same directory take turns."""

from __future__ import annotations

import asyncio
import os
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

from executor_service.engine.invocation import Invocation
from executor_service.graph.fingerprints import short_hash
from executor_service.workspaces.locks import locked
from executor_service.workspaces.model import Workspace, WorkspaceKind


class DirectoryTurn:
    """One invocation's turn. Other runs wait on a file lock, and its sub-runs for each other."""

    def __init__(self, parent: DirectoryTurn | None = None) -> None:
        self._parent = parent
        self._has_checkout = False
        self._among_sub_runs = asyncio.Lock()

    async def take(
        self,
        invocation: Invocation,
        workspace: Workspace,
        changes_it: bool,
        lock_folder: Path,
        until: AsyncExitStack,
    ) -> None:
        parent = self._parent if workspace.kind is WorkspaceKind.PARENTS else None
        is_its_own = workspace.kind is not WorkspaceKind.SHARED
        self._has_checkout = parent._has_checkout if parent else is_its_own
        if not changes_it:
            if parent:
                # It takes no turn itself, so its sub-runs take theirs among its siblings.
                self._among_sub_runs = parent._among_sub_runs
            return
        if parent:
            await until.enter_async_context(parent._among_sub_runs)
        if workspace.checkout and not self._has_checkout:
            real_path = await asyncio.to_thread(os.path.realpath, workspace.checkout)
            subject = f"another run that is working in {workspace.checkout}"
            with invocation.slot.waiting_for_others(), ExitStack() as waiting:

                def on_wait() -> None:
                    if invocation.waiting_for != subject:
                        waiting.enter_context(invocation.waiting(subject))

                lock = locked(lock_folder / f"checkout-{short_hash(real_path)}", on_wait)
                await until.enter_async_context(lock)
            self._has_checkout = True
