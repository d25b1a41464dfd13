"""Snapshots, the diffs between them and squash merges, on real repositories."""

import subprocess

import pytest

from executor_service.workspaces import changes, cleaning
from executor_service.workspaces.model import Workspace, WorkspaceKind
from executor_service.workspaces.snapshots import Mark, SnapshotStore


def sh(folder, script):
    identity = {
        f"GIT_{who}_{what}": "t@example.invalid"
        for who in ("AUTHOR", "COMMITTER")
        for what in ("NAME", "EMAIL")
    }
    env = {"PATH": "/usr/bin:/bin:/usr/local/bin", "HOME": str(folder), **identity}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path, scrubbed_process):
    folder = tmp_path / "checkout"
    folder.mkdir()
    sh(
        folder,
        "git init -qb main; seq 20 > a; echo built > .gitignore; git add .; git commit -qm start",
    )
    return folder


async def test_a_snapshot_has_untracked_files_and_leaves_the_repository_as_it_was(
    checkout, tmp_path
):
    store, listing = (
        SnapshotStore(tmp_path / "run", checkout),
        "find .git -type f | sort | xargs md5sum",
    )
    before = await store.take()
    sh(
        checkout,
        "echo staged > b; git add b; echo x > 'new é'; rm a; touch built; git init -q nested",
    )
    repository = sh(checkout, listing)
    after = await store.take()
    assert await store.changed_paths(before.tree, after.tree) == ["a", "b", "new é"]
    assert sh(checkout, listing) == repository


async def test_a_nodes_diff_leaves_out_its_pauses_and_names_who_ran_beside_it(checkout, tmp_path):
    store = SnapshotStore(tmp_path / "run", checkout)
    steps = [
        ("old", "true", "code", False),
        ("old", "touch redone", "code", True),
        ("new", "true", "code", False),
        ("new", "touch first", "code", True),
        ("new", "touch by-hand", "code", False),
        ("new", "true", "docs", False),
        ("new", "touch second", "code", True),
    ]
    for at, (fingerprint, script, node, is_end) in enumerate(steps):
        sh(checkout, script)
        snapshot = await store.take()
        store.add(Mark(node, "", fingerprint, is_end, at, snapshot))
    spans, beside = await changes.spans_of_node(store, "code")
    assert [file.path for file in await changes.changed_files(store, spans)] == ["first", "second"]
    assert beside == ["docs"]


@pytest.mark.parametrize(
    ("on_main", "is_kept"),
    [
        ("true", True),
        ("git checkout -q run -- a; git commit -qm half", True),
        ("git merge -q --squash run; git commit -qm all", False),
        (
            "git merge -q --squash run; git commit -qm all; echo later > a; git commit -qam more",
            False,
        ),
        (
            "sed -i 1d a; git commit -qam other; git merge -q --squash run; git commit -qm all",
            False,
        ),
    ],
)
async def test_a_squash_merge_counts_as_merged(checkout, tmp_path, on_main, is_kept):
    worktree = tmp_path / "worktree"
    sh(checkout, f"git worktree add -qb run {worktree}")
    sh(worktree, "echo 21 >> a; git commit -qam one; echo b > b; git add b; git commit -qm two")
    sh(checkout, on_main)
    workspace = Workspace(WorkspaceKind.WORKTREE, str(worktree), str(worktree), "run", "main")
    assert bool(await cleaning.reason_to_keep(workspace, worktree)) == is_kept
