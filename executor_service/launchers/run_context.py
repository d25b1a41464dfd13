"""What nodes may know of their run."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Workflow
from executor_service.launchers.folders import RunFolders
from executor_service.lifecycle.run import Run
from executor_service.workspaces.losses import check_folder
from executor_service.workspaces.model import WorkspaceKind
from executor_service.workspaces.state import state_key
from executor_service.workspaces.variables import load_variables
from service_kit.environment import GIT_HOOK_VARIABLES, variable
from service_kit.home import private_dir
from service_kit.masking import hide_variables


class Sessions(Protocol):
    """The ids of the sessions that `persist_session` keeps for a run's workflow."""

    async def load(self, key: str) -> str: ...

    async def keep(self, key: str, session_id: str) -> None: ...


def state_key_of(top: Run) -> str:
    """Runs with the same key share $STATE_DIR and kept sessions. Those of two teams never do."""
    assert top.workspace
    key = state_key(top.request.workspace, top.workspace, top.workflow)
    return short_hash(top.team, key) if top.team else key


async def load_environment(top: Run, workflow: Workflow, embedded: bool) -> dict[str, str]:
    """What nodes get from `.env` files and the config. Its secrets are masked from now on."""
    env = {**await load_variables(top.request.workspace, embedded), **workflow.settings.env}
    hide_variables(env)
    return env


class LiveRunContext:
    """Implements `RunContext`."""

    def __init__(
        self,
        run: Run,
        top: Run,
        workflow: Workflow,
        files: Mapping[str, str],
        folders: RunFolders,
        sessions: Sessions,
        env: Mapping[str, str],
        embedded: bool,
    ) -> None:
        assert run.workspace
        self.run_id = run.id
        self.workflow_name = workflow.name
        self.message = run.request.message
        self.inputs: Mapping[str, object] = workflow.bind_inputs(run.request.inputs)
        if embedded and run.workspace.directory == top.request.workspace.directory:
            # Started by a git hook in this very checkout, nodes see what is being committed.
            env = {name: value for name in GIT_HOOK_VARIABLES if (value := variable(name))} | {
                **env
            }
        self.settings = replace(workflow.settings, env=env)
        self.base_branch = run.workspace.base_branch
        project = top.request.workspace.directory
        self.import_directory = Path(project) if embedded and project else None
        self.shared_sessions_dir = None if embedded else folders.shared_sessions
        self.moved_folders = run.request.fork.moved if run.request.fork else {}
        self.may_lose_context = top.resume_state.fresh_resume > 0
        self.at_end = AsyncExitStack()
        self._original = run.request.fork.run_id if run.request.fork else ""
        self._workspace = run.workspace
        self._state_key = state_key_of(top)
        self._files, self._files_digest = files, run.files_digest
        self.folders = folders
        self._sessions = sessions
        self._embedded = embedded
        # The values of `with_files` for which the folders have been made.
        self._made: set[bool] = set()

    @cached_property
    def directory(self) -> Path:
        path = Path(self._workspace.directory)
        return path if self._workspace.kind is WorkspaceKind.SHARED else self.folders.made(path)

    @property
    def artifacts_dir(self) -> Path:
        return self.folders.artifacts

    @property
    def log_dir(self) -> Path:
        return self.folders.logs

    @cached_property
    def state_dir(self) -> Path:
        return self.folders.made(self.folders.states / self._state_key)

    @cached_property
    def files_dir(self) -> Path:
        return self.folders.write_files(self._files_digest, self._files)

    async def load_session(self, key: str) -> str:
        """A fork gets the one that its original first had, until it has kept one of its own."""
        session_id = await self._sessions.load(key)

        def settle(session_id: str) -> str:
            if self._original:
                original = self.folders.beside(self._original)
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
        await self._sessions.keep(key, session_id)
        if self._original:
            await asyncio.to_thread(self._note_session, key, "kept", session_id)

    async def check_folders(self, with_files: bool) -> None:
        """Make the folders that a process is given, and notice if an earlier node removed one."""
        if self._embedded and with_files in self._made:
            # Two looks at a local disk cost less than a thread. A server's volume may hang.
            self._check_folders(with_files)
        else:
            await asyncio.to_thread(self._check_folders, with_files)
            self._made.add(with_files)

    def _check_folders(self, with_files: bool) -> None:
        check_folder(self.directory, "where the run works")
        check_folder(self.artifacts_dir, "which held the run's artifacts")
        _ = self.log_dir, self.state_dir, with_files and self.files_dir

    def _note_session(self, key: str, which: str, session_id: str) -> None:
        note = self.folders.session_note(key, which)
        private_dir(note.parent)
        note.write_text(session_id)
