"""Notices that a run's folders are gone. Made anew they would be empty, and the run would go on
without what it has done.

A run's own directory and its artifacts folder are made on first use, so one that is missing is lost
only if it is known to have existed.
"""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from executor_service.graph.model import Work, Workflow
from executor_service.workspaces.model import Workspace, WorkspaceKind
from service_kit.errors import FailedPrecondition


def with_folders_noted(workspace: Workspace, artifacts: Path) -> Workspace:
    """The workspace as it is to be stored when an invocation ends."""
    return replace(
        workspace,
        had_directory=workspace.had_directory or os.path.isdir(workspace.directory),
        had_artifacts=workspace.had_artifacts or os.path.isdir(artifacts),
    )


def check_nothing_lost(
    workspace: Workspace, artifacts: Path, workflow: Workflow, completed: Iterable[str]
) -> None:
    """`completed` holds the ledger ids of the nodes that completed in earlier invocations.

    They tell of folders that were never noted, because an invocation crashed or is of version 0.1.
    """
    check_still_there(workspace)
    nodes = workflow.graph.nodes
    # Every node that starts a process or calls a model is given both folders.
    used = any(
        (node := nodes.get(name)) and isinstance(node.action, Work) and node.kind != "call"
        for name in completed
    )
    if used or workspace.had_directory:
        check_folder(Path(workspace.directory), "where the run works")
    if used or workspace.had_artifacts:
        check_folder(artifacts, "which held the run's artifacts")


def check_folder(folder: Path, role: str) -> None:
    if not os.path.isdir(folder):
        raise FailedPrecondition(
            f"{folder}, {role}, is gone; put it back, or create it empty to go on without its files"
        )


def check_still_there(workspace: Workspace) -> None:
    """Checks the folders that exist before any node runs."""
    folder = workspace.checkout or (
        workspace.directory if workspace.kind is WorkspaceKind.SHARED else ""
    )
    # Without `.git`, git would work on whichever repository lies above the folder.
    if folder and not os.path.exists(os.path.join(folder, ".git" if workspace.checkout else "")):
        how = ""
        if workspace.kind is WorkspaceKind.WORKTREE:
            command = shlex.join(["git", "worktree", "add", "--force", folder, workspace.branch])
            how = f" (in its repository, `{command}` restores what was committed)"
        raise FailedPrecondition(f"{folder}, where the run works, is gone; put it back{how}")
