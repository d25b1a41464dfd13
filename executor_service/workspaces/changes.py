"""What a run, or one of its nodes, has changed."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from executor_service.workspaces.git import git
from executor_service.workspaces.model import Workspace, WorkspaceKind
from executor_service.workspaces.snapshots import Mark, SnapshotStore
from service_kit.errors import NotFound

MOST_COMMITS = 100

# Whatever the user's git is set up to show, this is a patch that `git apply` takes.
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--find-renames")
_PREFIXES = ("--src-prefix=a/", "--dst-prefix=b/")


class Span(NamedTuple):
    """Two trees or commits."""

    before: str
    after: str


class ChangedFile(NamedTuple):
    path: str
    # The same as `path`, unless it was renamed.
    old_path: str
    # Lines. Both are 0 for a binary file.
    added: int
    removed: int
    is_binary: bool


def marks_of(marks: Sequence[Mark], node_id: str) -> list[Mark]:
    """Those that led to the node's present result, in each iteration if it is in a loop."""
    own = [mark for mark in marks if mark.node_id == node_id]
    own = [mark for mark in own if not mark.iteration] or own
    latest = {mark.iteration: mark.fingerprint for mark in own}
    return [mark for mark in own if mark.fingerprint == latest[mark.iteration]]


async def spans_of_node(store: SnapshotStore, node_id: str) -> tuple[list[Span], list[str]]:
    """What changed while it ran, leaving out its pauses; and the nodes that ran beside it."""
    marks = await asyncio.to_thread(store.marks)
    own, spans, beside = marks_of(marks, node_id), list[Span](), set[str]()
    if not own:
        raise NotFound(
            f"there is no snapshot of node {node_id[:80]!r}: it did not run in this run, or its "
            "snapshots were removed by `prune` or `clean`"
        )
    for start, following in zip(own, [*own[1:], None], strict=True):
        if start.is_end:
            continue
        # After a crash, its end is as the next node to begin found the files.
        later = (mark for mark in marks if mark.at > start.at and not mark.is_end)
        end = following if following and following.is_end else None
        end = end or (next(later, None) if following else None)
        after = end.snapshot.tree if end else (await store.take()).tree
        joins = spans and spans[-1].after == start.snapshot.tree
        spans.append(Span(spans.pop().before if joins else start.snapshot.tree, after))
        beside |= _running_between(marks, start.at, end.at if end else float("inf"))
    # A group is not beside the nodes of its body.
    family = node_id.partition(".")[0].partition(":")[0]
    return spans, sorted(name for name in beside if name.partition(".")[0] != family)


async def span_of_run(store: SnapshotStore, workspace: Workspace, is_under_way: bool) -> Span:
    marks = await asyncio.to_thread(store.marks)
    is_its_own = workspace.kind in (WorkspaceKind.WORKTREE, WorkspaceKind.CLONE)
    if is_its_own and workspace.start_commit and await asyncio.to_thread(store.checkout.is_dir):
        return Span(workspace.start_commit, (await store.take()).tree)
    if not marks:
        raise NotFound("the run has no snapshots, or `prune` or `clean` has removed them")
    # Others work in this checkout too, so what they did before and after the run is left out.
    last = await store.take() if is_under_way else marks[-1].snapshot
    return Span(marks[0].snapshot.tree, last.tree)


async def patch(store: SnapshotStore, span: Span, binary: bool) -> str:
    text = await store.git(*_DIFF, *_PREFIXES, *["--binary"] * binary, *span, "--")
    return f"{text}\n" if text else ""


async def changed_files(store: SnapshotStore, spans: Sequence[Span]) -> list[ChangedFile]:
    found: dict[str, ChangedFile] = {}
    for span in spans:
        fields = iter((await store.git(*_DIFF, "--numstat", "-z", *span, "--")).split("\0")[:-1])
        for field in fields:
            *counts, path = field.split("\t", 2)
            # The two paths of a renamed file follow in fields of their own.
            old, path = (path, path) if path else (next(fields), next(fields))
            added, removed = (0 if count == "-" else int(count) for count in counts)
            so_far = found.pop(old, ChangedFile(old, old, 0, 0, False))
            found[path] = ChangedFile(
                path, so_far.old_path, so_far.added + added, so_far.removed + removed, "-" in counts
            )
    return list(found.values())


async def branch_state(workspace: Workspace) -> tuple[list[str], list[str]]:
    """The commits since the run began, newest first, and the files that are not committed."""
    since = f"{workspace.start_commit or workspace.base_branch}..HEAD"
    listing = ("log", "--format=%h %s", "--no-show-signature", f"--max-count={MOST_COMMITS}")
    commits, status = await asyncio.gather(
        git(workspace.checkout, *listing, "--end-of-options", since, "--"),
        git(workspace.checkout, "status", "--porcelain", "-z", "--no-renames", "-uall"),
    )
    return commits.splitlines(), [line[3:] for line in status.split("\0")[:-1]]


def _running_between(marks: Sequence[Mark], start: float, end: float) -> set[str]:
    running: set[str] = set()
    for mark in marks:
        if mark.at >= end:
            break
        if not mark.is_end:
            running.add(mark.node_id)
        elif mark.at <= start:
            running.discard(mark.node_id)
    return running
