"""The folders that have been imported into a ledger, and those of them that are followed.

Under RUNTALLY_HOME/imports each ledger has a folder. There a folder of logs has `AGENT-HASH.db` for
its cursors and, if it is followed, `AGENT-HASH.follow` with its path.
"""

from __future__ import annotations

import asyncio
import hashlib
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from service_kit.errors import RuntallyError
from service_kit.home import create_private_file, private_dir

if TYPE_CHECKING:
    from runtally.client import AsyncClient
    from runtally.importers.sessions.files import Agent
    from runtally.importers.sessions.sending import Imported, Progress

_MOST_WARNINGS = 10
_SILENT_SECONDS = 2


async def import_folder(
    client: AsyncClient, agent: Agent, folder: Path, *, follow: bool, on_progress: Progress
) -> Imported:
    """Sends what is new. Only an embedded ledger follows a folder."""
    from runtally.importers.sessions.sending import send_new_usage

    def prepare() -> Path:
        path = os.fsencode(folder)
        private_dir(private_dir(client.home) / "imports")
        marker = private_dir(_state_folder(client)) / f"{agent.name}-{_hash(path)}.follow"
        if follow and client.embedded:
            create_private_file(marker, path)
        else:
            marker.unlink(missing_ok=True)
        return marker.with_suffix(".db")

    cursors_file = await asyncio.to_thread(prepare)
    return await send_new_usage(client.accounting, agent, folder, cursors_file, on_progress)


async def take_in_new_sessions(client: AsyncClient, warn: Callable[[str], None]) -> None:
    """Imports what is new in the folders that are followed. What goes wrong is only a warning."""
    followed = await asyncio.to_thread(_followed, client) if client.embedded else {}
    if not followed:
        return
    from runtally.importers.sessions.files import AGENTS
    from runtally.importers.sessions.sending import send_new_usage

    for marker, folder in followed.items():
        agent, cursors_file = AGENTS[marker.name.partition("-")[0]], marker.with_suffix(".db")
        on_progress = _warning_of_a_wait(folder, warn)
        try:
            result = await send_new_usage(
                client.accounting, agent, folder, cursors_file, on_progress
            )
        except RuntallyError as error:
            warn(f"new sessions in {folder} are left out: {error}")
        else:
            warn_of_problems(result, warn)


def _warning_of_a_wait(folder: Path, warn: Callable[[str], None]) -> Progress:
    due = time.monotonic() + _SILENT_SECONDS

    def on_progress(state: Imported) -> None:
        nonlocal due
        if state.waiting and time.monotonic() > due:
            warn(f"waiting for another import of {folder}")
            due = math.inf

    return on_progress


def warn_of_problems(result: Imported, warn: Callable[[str], None]) -> None:
    refused = [f"accounting refused part of session {reason}" for reason in result.refusals]
    problems = refused + result.problems
    for problem in problems[:_MOST_WARNINGS]:
        warn(problem)
    if len(problems) > _MOST_WARNINGS:
        warn(f"and {len(problems) - _MOST_WARNINGS:,} more like these")


def _followed(client: AsyncClient) -> dict[Path, Path]:
    markers = sorted(_state_folder(client).glob("*.follow"))
    return {marker: Path(os.fsdecode(marker.read_bytes())) for marker in markers}


def _state_folder(client: AsyncClient) -> Path:
    # A hash, because a database's URL may hold a password.
    ledger = client.services.addresses.get("accounting") or client.database_url
    return client.home / "imports" / (_hash(ledger.encode()) if ledger else "local")


def _hash(name: bytes) -> str:
    return hashlib.sha256(name).hexdigest()[:16]
