"""What a checkout held before and after each node, untracked files included.

A snapshot is a git tree. Its new objects go to a folder of the run, which is a bare repository that
borrows from the checkout's. So the checkout's branch, index and objects are never touched, and
removing that folder removes the snapshots.
"""

import asyncio
import os
import shutil
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec

from executor_service.graph.model import Node, Work, Workflow
from executor_service.workspaces.git import GitFailed, find_commit, git
from service_kit.batching import Batcher
from service_kit.errors import RuntallyError
from service_kit.home import private_dir
from service_kit.logs import get_logger

log = get_logger(__name__)

# A workflow that calls no model gets snapshots only up to this size, since each costs as much as
# several quick nodes.
MOST_NODES_WITHOUT_MODELS = 32
_MOST_SHARING = 1000


class Snapshot(msgspec.Struct, frozen=True):
    tree: str
    # The commit that was checked out. Empty before the first.
    head: str
    # The tree of $ARTIFACTS_DIR. Empty if that was.
    artifacts: str
    at: float


class Mark(msgspec.Struct, frozen=True):
    """A node began or ended with these files."""

    node_id: str
    iteration: str
    fingerprint: str
    is_end: bool
    at: float
    snapshot: Snapshot


class SnapshotStore:
    def __init__(self, run_folder: Path, checkout: Path) -> None:
        self.folder = run_folder / "snapshots"
        self.checkout = checkout
        self._artifacts = run_folder / "artifacts"
        self._index: Path | None = None

    async def take(self) -> Snapshot:
        at = time.time()
        self._index = self._index or await self._create()
        objects = {"GIT_OBJECT_DIRECTORY": str(self.folder / "objects")}
        tree, head, artifacts = await asyncio.gather(
            _write_tree(self.checkout, self._index, objects),
            find_commit(self.checkout, "HEAD"),
            self._artifacts_tree(),
        )
        return Snapshot(tree, head or "", artifacts, at)

    async def git(self, *arguments: str) -> str:
        """Run git where the snapshots can be read."""
        return await git(self.folder, *arguments, env={"GIT_DIR": str(self.folder)})

    async def changed_paths(self, before: str, after: str) -> list[str]:
        """Between two trees."""
        names = await self.git("diff", "--name-only", "--no-renames", "-z", before, after, "--")
        return names.split("\0")[:-1]

    def add(self, mark: Mark) -> None:
        with (self.folder / "marks.jsonl").open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(mark))

    def marks(self) -> list[Mark]:
        """Oldest first."""
        found = []
        with suppress(FileNotFoundError), (self.folder / "marks.jsonl").open("rb") as file:
            for line in file:
                with suppress(msgspec.DecodeError):  # A crash can leave half a line.
                    found.append(msgspec.json.decode(line, type=Mark))
        return sorted(found, key=lambda mark: mark.at)

    async def _create(self) -> Path:
        """Returns the checkout's index."""
        paths = ("--path-format=absolute", "--git-path", "index", "--git-path", "objects")
        found = await git(self.checkout, "rev-parse", *paths, "--show-object-format")
        index, objects, object_format = found.split("\n")

        def create() -> None:
            for name in ("refs", "objects/info"):
                private_dir(private_dir(private_dir(self.folder.parent) / "snapshots") / name)
            (self.folder / "HEAD").write_text("ref: refs/heads/none\n")
            (self.folder / "config").write_text(
                "[core]\nbare = true\nrepositoryformatversion = 1\n"
                f"[extensions]\nobjectformat = {object_format}\n"
            )
            (self.folder / "objects/info/alternates").write_bytes(os.fsencode(objects))

        await asyncio.to_thread(create)
        return Path(index)

    async def _artifacts_tree(self) -> str:
        if not await asyncio.to_thread(lambda: any(self._artifacts.glob("*"))):
            return ""
        where = {"GIT_DIR": str(self.folder), "GIT_WORK_TREE": str(self._artifacts)}
        index = self.folder / "artifacts-index"
        return await _write_tree(self._artifacts, index, where, "--force", keeps_index=True)


async def _write_tree(
    folder: Path, index: Path, env: dict[str, str], *options: str, keeps_index: bool = False
) -> str:
    """Works on a copy of the index, which spares git from reading the files that are unchanged."""
    with TemporaryDirectory(prefix="runtally-") as scratch:
        copy = Path(scratch, "index")
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.copy2, index, copy)
        env = {**env, "GIT_INDEX_FILE": str(copy)}
        config = ("core.splitIndex=false", "core.safecrlf=false")
        try:
            await git(folder, "add", "--all", "--ignore-errors", *options, env=env, config=config)
        except GitFailed as error:
            # With 1 it has passed over something, such as a nested repository without a commit.
            if error.exit_status != 1:
                raise
        tree = await git(folder, "write-tree", "--missing-ok", env=env, config=config)
        if keeps_index and copy.exists():
            draft = index.with_name(f"{Path(scratch).name}.draft")
            await asyncio.to_thread(lambda: Path(shutil.copy2(copy, draft)).replace(index))
        return tree


class StoreCalls(NamedTuple):
    """Those of a SnapshotStore, wherever it is."""

    take: Callable[[], Awaitable[Snapshot]]
    add: Callable[[Mark], Awaitable[None]]


class SnapshotTaker:
    """Takes the snapshots of one invocation. One serves a node's end and the next start."""

    def __init__(self, store: StoreCalls | None, workflow: Workflow, is_top_level: bool) -> None:
        self._store = store
        # Nodes that begin or end while a snapshot is being taken share the next one.
        self._takings = Batcher(self._take_for_all, _MOST_SHARING)
        size = len(workflow.graph.nodes)
        is_worth_it = bool(workflow.providers) or 1 < size <= MOST_NODES_WITHOUT_MODELS
        self._covers_all = is_top_level and is_worth_it
        self._running = 0
        # A snapshot since which no node has run.
        self._current: asyncio.Future[Snapshot] | None = None
        self._marking: set[asyncio.Task[None]] = set()

    async def before(self, node: Node, iteration: str, fingerprint: str) -> None:
        """Returns once the node may change the files."""
        if self._store:
            self._mark(node, iteration, fingerprint, is_end=False)
            await self.finish()

    @contextmanager
    def during(self, node: Node, iteration: str, fingerprint: str) -> Iterator[None]:
        """Nobody waits for the snapshot at its end but the next node to begin."""
        self._running, self._current = self._running + 1, None
        try:
            yield
        finally:
            self._running -= 1
            self._mark(node, iteration, fingerprint, is_end=True)

    async def finish(self) -> None:
        if self._marking:
            await asyncio.wait(self._marking)

    async def _take_for_all(self, askers: list[None]) -> list[Snapshot]:
        assert self._store
        return [await self._store.take()] * len(askers)

    def _mark(self, node: Node, iteration: str, fingerprint: str, is_end: bool) -> None:
        store, is_call = self._store, isinstance(node.action, Work) and node.action.provider
        if store is None or not (is_call or (self._covers_all and not iteration)):
            return
        taking, at = self._current or self._takings.submit(None), time.time()
        self._current = None if self._running else taking

        async def mark() -> None:
            try:
                taken = Mark(node.ledger_id, iteration, fingerprint, is_end, at, await taking)
                await store.add(taken)
            except (RuntallyError, OSError) as error:
                # It costs a diff, and must not cost the run.
                log.warning("snapshot_failed", node=node.ledger_id, error=str(error))

        self._marking.add(task := asyncio.create_task(mark()))
        task.add_done_callback(self._marking.discard)
