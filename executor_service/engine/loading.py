"""Loads workflows from a run's copy of its files, once for all the runs that share it."""

import asyncio
from collections import OrderedDict

from executor_service.graph.model import Workflow
from executor_service.store import files as stored_files
from executor_service.store.files import Files
from executor_service.store.run import Request, Run
from executor_service.workflows.loader import load_workflow
from service_kit.database import Database

_WORKFLOWS_KEPT = 32
# Files up to this size load faster than a hand-off to a thread is worth.
_SMALL_BYTES = 16 * 1024

_Key = tuple[str, str, str, str]


class WorkflowCache:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._loaded: OrderedDict[_Key, Workflow] = OrderedDict()

    async def files(self, digest: str) -> Files:
        return await self._database.read(stored_files.load, digest)

    async def of_run(self, run: Run) -> Workflow:
        request = run.request
        kept = self._loaded.get(_key(run.files_digest, request.source_workflow, request))
        return kept or await self.load(await self.files(run.files_digest), request)

    async def load(self, files: Files, request: Request) -> Workflow:
        name = request.source_workflow
        key = _key(files.digest, name, request)
        if len(files.content) > _SMALL_BYTES and key not in self._loaded:
            self._loaded[key] = await asyncio.to_thread(_load, files, name, request)
        return self.load_now(files, name, request)

    def load_now(self, files: Files, name: str, request: Request) -> Workflow:
        key = _key(files.digest, name, request)
        workflow = self._loaded.pop(key, None) or _load(files, name, request)
        self._loaded[key] = workflow
        while len(self._loaded) > _WORKFLOWS_KEPT:
            self._loaded.popitem(last=False)
        return workflow


def _key(digest: str, name: str, request: Request) -> _Key:
    return digest, name, request.provider, request.model


def _load(files: Files, name: str, request: Request) -> Workflow:
    return load_workflow(files.by_path, name, provider=request.provider, model=request.model)
