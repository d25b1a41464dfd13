"""The feed of changes over all runs. It reads the database, so it sees every executor's work."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping

from executor_service.lifecycle.run import Status
from executor_service.store.activity import Activity, recent_activity
from runtally_api.executor.v1.executor_pb2 import WatchChangesResponse
from service_kit.database import Database

_TICK_SECONDS = 0.07
# With very many runs the ticks grow longer, so that looking takes a tenth of the time at most.
_REST_PER_LOOK = 9
_LONGEST_TICK_SECONDS = 1.0
# A change is stamped before it is committed, and perhaps by a clock that is behind this one.
_LATE_SECONDS = 3.0


async def watch_changes(
    database: Database, only_team: str | None
) -> AsyncIterator[WatchChangesResponse]:
    async def look(since: float) -> dict[str, Activity]:
        found = await database.read(recent_activity, since)
        return {run_id: run for run_id, run in found.items() if only_team in (None, run.team)}

    looked_at = time.time()
    before = await look(looked_at - _LATE_SECONDS)
    yield WatchChangesResponse()
    changed_before: set[str] = set()
    while True:
        rest = (time.time() - looked_at) * _REST_PER_LOOK
        await asyncio.sleep(min(max(_TICK_SECONDS, rest), _LONGEST_TICK_SECONDS))
        since, looked_at = looked_at - _LATE_SECONDS, time.time()
        after = await look(since)
        changed, moved = _changes_between(before, after)
        # Events reach accounting a moment after they are written, so they are told a tick late.
        if moved or changed_before:
            run_ids = sorted(moved | changed_before)
            yield WatchChangesResponse(run_ids=run_ids, status_changed=bool(moved))
        before, changed_before = after, changed


def _changes_between(
    before: Mapping[str, Activity], after: Mapping[str, Activity]
) -> tuple[set[str], set[str]]:
    """The runs that changed at all, and those whose status did, with their parents and roots."""
    changed: set[str] = set()
    moved: set[str] = set()
    for run_id, run in {**before, **after}.items():
        old, new = before.get(run_id), after.get(run_id)
        has_only_aged = new is None and run.status != Status.RUNNING
        if old != new and not has_only_aged:
            family = {run_id, run.parent_id or run_id, run.root_id}
            changed |= family
            if not (old and new and old.updated_at == new.updated_at):
                moved |= family
    return changed, moved
