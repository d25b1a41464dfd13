"""The summary of what a run, or one of its nodes, has changed."""

from contextlib import suppress

from executor_service.graph.text import sendable
from executor_service.workspaces import changes
from executor_service.workspaces.git import GitFailed
from executor_service.workspaces.model import Workspace, WorkspaceKind
from executor_service.workspaces.snapshots import SnapshotStore
from runtally_api.executor.v1.executor_pb2 import Changes
from service_kit.masking import mask

MOST_FILES = 10_000


async def summarise(
    store: SnapshotStore, workspace: Workspace, node_id: str, is_under_way: bool
) -> tuple[Changes, list[changes.Span]]:
    """Also gives the spans whose patches make up the change."""
    summary = Changes()
    if node_id:
        spans, beside = await changes.spans_of_node(store, node_id)
        summary.nodes_beside.extend(beside)
    else:
        spans = [await changes.span_of_run(store, workspace, is_under_way)]
        if workspace.kind in (WorkspaceKind.WORKTREE, WorkspaceKind.CLONE):
            with suppress(GitFailed):  # The worktree is gone.
                commits, uncommitted = await changes.branch_state(workspace)
                summary.commits.extend(sendable(mask(commit)) for commit in commits)
                summary.uncommitted_files = len(uncommitted)
    files = await changes.changed_files(store, spans)
    summary.changed_files = len(files)
    summary.added_lines = sum(file.added for file in files)
    summary.removed_lines = sum(file.removed for file in files)
    for file in files[:MOST_FILES]:
        summary.files.add(
            path=sendable(file.path),
            added_lines=file.added,
            removed_lines=file.removed,
            binary=file.is_binary,
            renamed_from="" if file.old_path == file.path else sendable(file.old_path),
        )
    return summary, spans
