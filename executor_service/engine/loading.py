"""Loads workflows from a run's copy of its files, once for all the runs that share it."""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from executor_service.graph.model import Workflow
from executor_service.launchers.loading import load_for
from executor_service.lifecycle.run import Request, Run
from executor_service.store import files as stored_files
from executor_service.store.files import Files
from service_kit.database import Database
from service_kit.errors import InvalidArgument

_WORKFLOWS_KEPT = 32
# Files up to this size load faster than a hand-off to a thread is worth.
_SMALL_BYTES = 16 * 1024


class Loaded(NamedTuple):
    workflow: Workflow
    files: Files


class WorkflowCache:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._kept: OrderedDict[tuple[object, ...], Loaded] = OrderedDict()

    async def load(self, files: Files | str, request: Request) -> Loaded:
        """`files` may be the digest of a stored copy."""
        digest = files if isinstance(files, str) else files.digest
        models = (request.provider, request.model, *request.node_models.items())
        key = (digest, request.source_workflow, request.first_release, models)
        loaded = self._kept.pop(key, None) or await self._load(files, request)
        self._kept[key] = loaded
        while len(self._kept) > _WORKFLOWS_KEPT:
            self._kept.popitem(last=False)
        return loaded

    async def workflow_of(self, run: Run) -> Workflow:
        return (await self.load(run.files_digest, run.request)).workflow

    async def env_of(self, top: Run) -> Mapping[str, str]:
        """What the nodes of a top-level run get from its config."""
        with suppress(InvalidArgument):  # A later version may refuse the workflow.
            return (await self.workflow_of(top)).settings.env
        return {}

    async def _load(self, files: Files | str, request: Request) -> Loaded:
        if isinstance(files, str):
            files = await self._database.read(stored_files.load, files)
        load = partial(load_for, request, files.by_path)
        is_small = len(files.content) <= _SMALL_BYTES
        return Loaded(load() if is_small else await asyncio.to_thread(load), files)
