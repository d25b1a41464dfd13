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


def with_folders_noted(place: Workspace, artifacts: Path) -> Workspace:
    """The place as it is to be stored when an invocation ends."""
    return replace(
        place,
        had_directory=place.had_directory or os.path.isdir(place.directory),
        had_artifacts=place.had_artifacts or os.path.isdir(artifacts),
    )


def check_nothing_lost(
    place: Workspace, artifacts: Path, workflow: Workflow, completed: Iterable[str]
) -> None:
    """`completed` holds the ledger ids of the nodes that completed in earlier invocations.

    They tell of folders that were never noted, because an invocation crashed or is of version 0.1.
    """
    check_still_there(place)
    nodes = workflow.graph.nodes
    # Every node that starts a process or calls a model is given both folders.
    used = any(
        (node := nodes.get(name)) and isinstance(node.action, Work) and node.kind != "call"
        for name in completed
    )
    if used or place.had_directory:
        check_folder(Path(place.directory), "where the run works")
    if used or place.had_artifacts:
        check_folder(artifacts, "which held the run's artifacts")


def check_folder(folder: Path, role: str) -> None:
    if not os.path.isdir(folder):
        raise FailedPrecondition(
            f"{folder}, {role}, is gone; put it back, or create it empty to go on without its files"
        )


def check_still_there(place: Workspace) -> None:
    """Checks the folders that exist before any node runs."""
    folder = place.checkout or (place.directory if place.kind is WorkspaceKind.SHARED else "")
    # Without `.git`, git would work on whichever repository lies above the folder.
    if folder and not os.path.exists(os.path.join(folder, ".git" if place.checkout else "")):
        how = ""
        if place.kind is WorkspaceKind.WORKTREE:
            command = shlex.join(["git", "worktree", "add", "--force", folder, place.branch])
            how = f" (in its repository, `{command}` restores what was committed)"
        raise FailedPrecondition(f"{folder}, where the run works, is gone; put it back{how}")
