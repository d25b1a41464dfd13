"""What nodes may know of their run."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from executor_service.engine.folders import RunFolders
from executor_service.engine.run_store import RunStore
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Workflow
from executor_service.lifecycle.run import Run
from executor_service.settings import ExecutorSettings
from executor_service.store import sessions
from executor_service.store.files import Files
from executor_service.workspaces.losses import check_folder
from executor_service.workspaces.model import WorkspaceKind
from executor_service.workspaces.state import state_key
from service_kit.home import private_dir


class LiveRunContext:
    """Implements `RunContext`."""

    def __init__(
        self,
        run: Run,
        top: Run,
        workflow: Workflow,
        files: Files,
        folders: RunFolders,
        store: RunStore,
        variables: Mapping[str, str],
        settings: ExecutorSettings,
    ) -> None:
        assert run.workspace and top.workspace
        self.run_id = run.id
        self.workflow_name = workflow.name
        self.message = run.request.message
        self.inputs: Mapping[str, object] = workflow.bind_inputs(run.request.inputs)
        self.settings = replace(workflow.settings, env={**variables, **workflow.settings.env})
        self.base_branch = run.workspace.base_branch
        project = top.request.workspace.directory
        self.import_directory = Path(project) if settings.imports_project_code and project else None
        self.shared_sessions_dir = folders.shared_sessions if settings.shares_runs else None
        self.moved_folders = run.request.fork.moved if run.request.fork else {}
        self.may_lose_context = top.resume_state.fresh_resume > 0
        self._original = run.request.fork.run_id if run.request.fork else ""
        self._workspace = run.workspace
        key = state_key(top.request.workspace, top.workspace, top.workflow)
        self._state_key = short_hash(top.team, key) if top.team else key
        self._files = files
        self.folders = folders
        self._store = store

    @cached_property
    def directory(self) -> Path:
        path = Path(self._workspace.directory)
        return path if self._workspace.kind is WorkspaceKind.SHARED else private_dir(path)

    @property
    def artifacts_dir(self) -> Path:
        return self.folders.artifacts

    @property
    def log_dir(self) -> Path:
        return self.folders.logs

    @cached_property
    def state_dir(self) -> Path:
        return private_dir(self.folders.data_dir / "state" / self._state_key)

    @cached_property
    def files_dir(self) -> Path:
        return self.folders.write_files(self._files.digest, self._files.by_path)

    async def load_session(self, key: str) -> str:
        """A fork gets the one that its original first had, until it has kept one of its own."""
        session_id = await self._store.read(sessions.load, self._session_key(key))

        def settle(session_id: str) -> str:
            if self._original:
                original = RunFolders(self.folders.data_dir, self._original)
                for note in (
                    original.session_note(key, "first"),
                    self.folders.session_note(key, "kept"),
                ):
                    with suppress(FileNotFoundError):
                        session_id = note.read_text()
            if not self.folders.session_note(key, "first").exists():
                self._note_session(key, "first", session_id)
            return session_id

        return await asyncio.to_thread(settle, session_id)

    async def keep_session(self, key: str, session_id: str) -> None:
        await self._store.write(sessions.keep, self._session_key(key), session_id)
        if self._original:
            await asyncio.to_thread(self._note_session, key, "kept", session_id)

    def check_folders(self, with_files: bool) -> None:
        """Make the folders that a process is given, and notice if an earlier node removed one.

        It may block, so that nothing has to when a node asks for them.
        """
        check_folder(self.directory, "where the run works")
        check_folder(self.artifacts_dir, "which held the run's artifacts")
        _ = self.log_dir, self.state_dir, with_files and self.files_dir

    def _note_session(self, key: str, which: str, session_id: str) -> None:
        note = self.folders.session_note(key, which)
        private_dir(note.parent)
        note.write_text(session_id)

    def _session_key(self, key: str) -> str:
        return short_hash(self._state_key, self.workflow_name, key)
