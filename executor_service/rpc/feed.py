"""The feed of changes over all runs. It reads the database, so it sees every executor's work."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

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

# The team of each run, by its id.
_Runs = dict[str, str]


@dataclass(eq=False)
class _Watcher:
    only_team: str | None
    # What it has not been told yet.
    run_ids: set[str] = field(default_factory=set)
    status_changed: bool = False
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    def note(self, runs: _Runs, status_changed: bool) -> None:
        if own := {run_id for run_id, team in runs.items() if self.only_team in (None, team)}:
            self.run_ids |= own
            self.status_changed |= status_changed
            self.has_news.set()


class Feed:
    """One task reads the database for all watchers, while there are any."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._watchers: set[_Watcher] = set()
        self._polling: asyncio.Task[None] | None = None

    async def watch(self, only_team: str | None) -> AsyncIterator[WatchChangesResponse]:
        looked_at = time.time()
        before = await self._database.read(recent_activity, looked_at - _LATE_SECONDS)
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll(before, looked_at))
        polling, watcher = self._polling, _Watcher(only_team)
        self._watchers.add(watcher)
        try:
            yield WatchChangesResponse()
            while True:
                await watcher.has_news.wait()
                if polling.done():
                    polling.result()
                news = WatchChangesResponse(
                    run_ids=sorted(watcher.run_ids), status_changed=watcher.status_changed
                )
                watcher.run_ids, watcher.status_changed = set(), False
                watcher.has_news.clear()
                yield news
        finally:
            self._watchers.remove(watcher)
            # After an outage this may be a later task than the one that it began with.
            if self._polling and not self._watchers:
                self._polling.cancel()
                self._polling = None

    async def _poll(self, before: Mapping[str, Activity], looked_at: float) -> None:
        changed_before: _Runs = {}
        try:
            while True:
                rest = (time.time() - looked_at) * _REST_PER_LOOK
                await asyncio.sleep(min(max(_TICK_SECONDS, rest), _LONGEST_TICK_SECONDS))
                since, looked_at = looked_at - _LATE_SECONDS, time.time()
                after = await self._database.read(recent_activity, since)
                changed, moved = _changes_between(before, after)
                for watcher in self._watchers:
                    watcher.note(moved, status_changed=True)
                    # Events reach accounting just after they are written, so they are told late.
                    watcher.note(changed_before, status_changed=False)
                before, changed_before = after, changed
        except Exception:
            for watcher in self._watchers:
                watcher.has_news.set()
            raise


def _changes_between(
    before: Mapping[str, Activity], after: Mapping[str, Activity]
) -> tuple[_Runs, _Runs]:
    """The runs that changed at all, and those whose status did, with their parents and roots."""
    changed: _Runs = {}
    moved: _Runs = {}
    for run_id, run in {**before, **after}.items():
        old, new = before.get(run_id), after.get(run_id)
        has_only_aged = new is None and run.status != Status.RUNNING
        if old != new and not has_only_aged:
            family = dict.fromkeys([run_id, run.parent_id or run_id, run.root_id], run.team)
            changed |= family
            if not (old and new and old.updated_at == new.updated_at):
                moved |= family
    return changed, moved
