"""What a run changed in its checkout, for people and as JSON."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from runtally.reports.figures import counted
from runtally_api.executor.v1.executor_pb2 import Changes, ReadChangesRequest
from service_kit.errors import FailedPrecondition, NotFound
from service_kit.statuses import rpc_errors

if TYPE_CHECKING:
    from runtally_api.executor.v1.executor_pb2_grpc import ExecutorServiceAsyncStub


async def read_changes(executor: ExecutorServiceAsyncStub, run_id: str) -> Changes | None:
    """None if the run has no git checkout, or nothing is left of it."""
    request = ReadChangesRequest(run_id=run_id, summary_only=True)
    with suppress(FailedPrecondition, NotFound), rpc_errors():
        (first,) = [part async for part in executor.ReadChanges(request)]
        return first.summary
    return None


def changes_in_words(changes: Changes) -> str:
    if not changes.changed_files:
        return "no file changed"
    lines = f"+{changes.added_lines:,} -{changes.removed_lines:,}"
    return f"{counted(changes.changed_files, 'file')} changed, {lines}"


def branch_in_words(changes: Changes) -> str:
    commits = counted(len(changes.commits), "commit")
    loose = changes.uncommitted_files
    return f"{commits}, and {counted(loose, 'file')} not committed" if loose else commits


def changes_json(changes: Changes) -> dict[str, object]:
    return {
        "changed_files": changes.changed_files,
        "added_lines": changes.added_lines,
        "removed_lines": changes.removed_lines,
        "files": [
            {
                "path": file.path,
                "added_lines": file.added_lines,
                "removed_lines": file.removed_lines,
                "binary": file.binary,
                "renamed_from": file.renamed_from or None,
            }
            for file in changes.files
        ],
        "commits": list(changes.commits),
        "uncommitted_files": changes.uncommitted_files,
        "nodes_beside": list(changes.nodes_beside),
    }
