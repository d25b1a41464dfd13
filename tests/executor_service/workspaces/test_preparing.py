"""Real git repositories, without an executor."""

import asyncio
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import ProjectSettings
from executor_service.workflows.loader import load_workflow
from executor_service.workspaces import cleaning
from executor_service.workspaces.git import find_checkout
from executor_service.workspaces.locks import locked
from executor_service.workspaces.losses import check_nothing_lost, with_folders_noted
from executor_service.workspaces.model import Origin, Workspace, WorkspaceKind, WorkspaceRequest
from executor_service.workspaces.preparing import check_checkout, prepare, workspace_without_git
from executor_service.workspaces.state import state_key
from executor_service.workspaces.variables import load_variables, read_variables
from service_kit.errors import FailedPrecondition, InvalidArgument
from service_kit.masking import mask

WORKFLOW = load_workflow(
    {"w.yaml": "name: w\nnodes: [{id: shell, bash: pwd}, {id: ask, approval: {message: Go}}]"}, ""
)


@pytest.fixture(autouse=True)
def _own_git_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "ARCHON_HOME"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.invalid\n")


def sh(folder, script):
    """`save TEXT` commits a file `version`."""
    save = 'save() { echo $1 > version; git add --all; git commit -qm "$1"; }'
    return subprocess.check_output(["bash", "-ec", f"{save}\n{script}"], cwd=folder, text=True)


@pytest.fixture
def repository(tmp_path):
    sh(tmp_path, "git init -qb main origin; cd origin; save first; git clone -q . ../repository")
    return tmp_path / "repository"


async def always_over(_run_id):
    return True


async def start(directory, run_id="run", workflow=WORKFLOW, **options):
    data_dir = Path.home() / "data"
    request = WorkspaceRequest("" if "git_url" in options else str(directory), **options)
    checkout = find_checkout(Path(request.directory)) if request.directory else None
    await check_checkout(data_dir, checkout, request, workflow, always_over)
    return await prepare(data_dir, run_id, request, workflow, always_over)


def version(place, folder=""):
    return Path(place.directory, folder, "version").read_text().strip()


FETCHED = "(cd ../origin; save remote); git fetch -q"
FEATURE = "git switch -qc feature; save feature"


@pytest.mark.parametrize(
    ("script", "options", "ref", "expected"),
    [
        ("", {}, "main", "first"),
        (FETCHED, {}, "origin/main", "remote"),
        (FETCHED, {"git_ref": "main"}, "main", "first"),
        (f"{FETCHED}; git checkout -q origin/main", {}, "origin/main", "remote"),
        (f"{FETCHED}; save local", {}, "main", "local"),
        (f"{FETCHED}; git switch -qc new origin/main", {}, "origin/main", "remote"),
        (FEATURE, {"base_branch": "main"}, "main", "first"),
        (FEATURE, {"git_ref": "HEAD"}, "feature", "feature"),
        (FEATURE, {"no_worktree": True}, "feature", "feature"),
        (
            f"(cd ../origin; {FEATURE}); git fetch -q",
            {"branch": "feature"},
            "origin/feature",
            "feature",
        ),
    ],
)
async def test_where_a_run_starts(repository, script, options, ref, expected):
    sh(repository, script)
    place = await start(repository, **options)
    assert (place.start_ref, version(place)) == (ref, expected)
    assert place.start_commit == sh(place.directory, "git rev-parse HEAD").strip()


@pytest.mark.parametrize(
    ("script", "options", "reason"),
    [
        (FEATURE, {}, "feature has commits that main lacks"),
        (FEATURE, {"branch": "new"}, "feature has commits that main lacks"),
        ("git switch -q --detach; save loose", {}, "HEAD has commits that main lacks"),
        ("git tag v1; save new; git checkout -q v1", {}, "HEAD is at an older commit than main"),
        ("", {"branch": "main"}, "main is checked out in .*repository"),
        ("", {"branch": "a..b"}, "does not allow 'a..b'"),
        ("git branch old; save new", {"branch": "old", "git_ref": "main"}, "old exists, and lacks"),
    ],
)
async def test_a_start_that_may_not_be_meant_is_refused(repository, script, options, reason):
    sh(repository, script)
    with pytest.raises((FailedPrecondition, InvalidArgument), match=reason):
        await start(repository, **options)


async def test_the_config_can_choose_and_uncommitted_changes_are_named(repository, tmp_path):
    sh(repository, f"{FEATURE}; echo edited > version")
    workflow = replace(WORKFLOW, settings=ProjectSettings(base_branch="main"))
    request = WorkspaceRequest(str(repository))
    (warning,) = await check_checkout(
        tmp_path, Path(request.directory), request, workflow, always_over
    )
    assert "uncommitted changes" in warning


async def test_a_project_folder_that_was_never_committed_is_not_made_empty(repository):
    (repository / "new").mkdir()
    with pytest.raises(FailedPrecondition, match="main has no folder new"):
        await start(repository / "new")


async def test_uncommitted_work_follows_its_branch(repository):
    first = await start(repository, "first", branch="job")
    sh(first.directory, "git mv version moved; mkdir version; ln -s ../moved version/link")
    second = await start(repository, "second", branch="job")
    third = await start(repository, "third", branch="job")
    for place in (first, second, third):
        assert sh(place.directory, "cat version/link; readlink version/link") == "first\n../moved\n"
    assert sh(repository, "git worktree list").count("[job]") == 1


@pytest.mark.parametrize("clone", [False, True])
async def test_a_failing_hook_is_named_and_the_run_can_be_tried_again(repository, tmp_path, clone):
    hook = tmp_path / "post-checkout"
    hook.write_text("#!/bin/sh\necho git-lfs is missing; exit 2\n")
    hook.chmod(0o755)
    sh(repository, f"git config --global core.hooksPath {tmp_path}")
    options = {"git_url": repository.as_uri()} if clone else {}
    with pytest.raises(FailedPrecondition, match=r"post-checkout hook failed.*git-lfs is missing"):
        await start(repository, **options)
    assert "runtally" not in sh(repository, "git branch; git worktree list | tail -n +2")
    hook.unlink()
    assert version(await start(repository, **options)) == "first"


@pytest.fixture
def with_submodules(repository, tmp_path):
    """The repository holds `lib`, which holds `deep`."""
    sh(
        tmp_path,
        f"""git config --global protocol.file.allow always
        git init -q deep; cd deep; save deep; cd ..
        git init -q lib; cd lib; git submodule -q add {tmp_path}/deep; save lib; cd ../repository
        git submodule -q add {tmp_path}/lib 'my lib'; save top
        git submodule -q update --init --recursive""",
    )
    return repository


async def test_submodules_come_from_the_checkout_and_their_work_is_kept(with_submodules, tmp_path):
    sh(with_submodules, "(cd 'my lib'; git switch -q --detach; save unpushed); save newer")
    sh(tmp_path, "git config --global --unset protocol.file.allow; rm -rf lib deep")
    idle, busy = await start(with_submodules, "idle"), await start(with_submodules, "busy")
    assert (version(idle, "my lib"), version(idle, "my lib/deep")) == ("unpushed", "deep")
    assert sh(idle.directory, "git -C 'my lib' remote get-url origin") == f"{tmp_path}/lib\n"

    sh(busy.directory, "(cd 'my lib'; save work); save pointer; git branch merged")
    assert "submodules" in await cleaning.reason_to_keep(busy, Path(busy.checkout))
    assert await cleaning.reason_to_keep(idle, Path(idle.checkout)) == ""
    await cleaning.remove(idle, Path(idle.checkout))
    assert not Path(idle.checkout).exists()
    assert sh(with_submodules, "git status --porcelain; cat 'my lib/version'") == "unpushed\n"


async def test_a_clone_fetches_its_submodules_or_says_why_not(with_submodules, tmp_path):
    sh(tmp_path, "git clone -q --bare repository bare.git")
    url = (tmp_path / "bare.git").as_uri()
    assert version(await start(None, git_url=url), "my lib/deep") == "deep"
    shutil.rmtree(tmp_path / "lib")
    with pytest.raises(FailedPrecondition, match="cannot check out the submodule my lib"):
        await start(None, git_url=url)
    without = replace(WORKFLOW, settings=ProjectSettings(init_submodules=False))
    assert version(await start(None, workflow=without, git_url=url)) == "top"


async def test_state_keys_of_directories_and_urls_are_those_of_the_first_release(repository):
    sh(repository, "git worktree add -q ../linked")
    for directory in (repository, repository.parent / "linked"):
        place = await start(directory, no_worktree=True)
        assert state_key(WorkspaceRequest(str(directory)), place, "w") == short_hash(
            str(repository)
        )
    place = await start(None, git_url=repository.as_uri())
    assert state_key(WorkspaceRequest(git_url="url"), place, "w") == short_hash("url")


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        ("ada /p .runtally/workflows/w.yaml 1", "ada /p .runtally/workflows/w.yaml 2", True),
        ("ada /p .runtally/workflows/w.yaml 1", "ada /p .archon/workflows/w.yaml 1", False),
        ("ada /p .runtally/workflows/w.yaml 1", "ada /q .runtally/workflows/w.yaml 1", False),
        ("ada /p .runtally/workflows/w.yaml 1", "bob /p .runtally/workflows/w.yaml 1", False),
        ("ada /p w.yaml 1", "ada /p w.yaml 2", False),
        ("  .runtally/workflows/w.yaml 1", "  .runtally/workflows/w.yaml 2", False),
        ("  w.yaml 1", "  w.yaml 1", True),
    ],
)
def test_which_runs_without_a_directory_share_state(tmp_path, one, other, shared):
    request = WorkspaceRequest()
    origins = (Origin(*text.split(" ")) for text in (one, other))
    places = (
        workspace_without_git(tmp_path, "run", None, request, WORKFLOW, each) for each in origins
    )
    assert (len({state_key(request, place, "w") for place in places}) == 1) == shared


def test_a_missing_folder_is_lost_only_if_it_was_made(tmp_path):
    artifacts = tmp_path / "artifacts"
    place = with_folders_noted(Workspace(WorkspaceKind.OWN, str(tmp_path / "own")), artifacts)
    check_nothing_lost(place, artifacts, WORKFLOW, ["ask"])
    with pytest.raises(FailedPrecondition, match="own, where the run works, is gone"):
        check_nothing_lost(place, artifacts, WORKFLOW, ["shell"])
    artifacts.mkdir()
    place = with_folders_noted(place, artifacts)
    artifacts.rmdir()
    with pytest.raises(FailedPrecondition, match="artifacts, is gone"):
        check_nothing_lost(with_folders_noted(place, artifacts), artifacts, WORKFLOW, [])


def variables_of(project, content):
    (project / ".archon").mkdir()
    (project / ".archon/.env").write_bytes(content)
    return read_variables(WorkspaceRequest(str(project)))


def test_an_env_file_is_read_as_people_save_it(repository):
    text = (
        '\ufeffA=1\r\n\r\n# note\r\nexport B = "x y" # why\r\nC=p$x${A}\r\nRUNTALLY_TOKEN=t\r\nD='
    )
    assert variables_of(repository, text.encode()) == {
        "A": "1",
        "B": "x y",
        "C": "p$x${A}",
        "D": "",
    }


def test_a_bad_line_of_an_env_file_is_named_but_not_shown(repository):
    with pytest.raises(FailedPrecondition, match=r"^line 3 of \S+ is not NAME=VALUE$"):
        variables_of(repository, b'A=1\n\nKEY="secret\n')


async def test_the_password_of_a_git_url_is_masked():
    url = "https://ada:a-long-password@example.invalid/code.git"
    await load_variables(WorkspaceRequest(git_url=url))
    assert "a-long-password" not in mask(f"origin {url} (fetch)")


async def test_hooks_do_not_get_our_secrets(repository, monkeypatch):
    monkeypatch.setenv("RUNTALLY_TOKEN", "ours")
    hook = repository / ".git/hooks/post-checkout"
    hook.write_text("#!/bin/sh\necho ${RUNTALLY_TOKEN-unset} > version\n")
    hook.chmod(0o755)
    assert version(await start(repository)) == "unset"


async def test_the_event_loop_never_touches_a_servers_volume(repository, tmp_path, monkeypatch):
    on_the_loop = []

    def watch(name, real):
        def watched(path, *arguments, **options):
            if threading.current_thread() is threading.main_thread() and str(tmp_path) in str(path):
                on_the_loop.append((name, str(path)))
            return real(path, *arguments, **options)

        monkeypatch.setattr(os, name, watched)

    for name in ("stat", "lstat", "access", "open", "mkdir"):
        watch(name, getattr(os, name))
    monkeypatch.setenv("ARCHON_HOME", "/nowhere")
    here = {"directory": str(repository), "branch": "work"}
    for number, asked in enumerate([here, here, {"git_url": str(repository)}]):
        request = WorkspaceRequest(**asked)
        await prepare(tmp_path / "data", f"run{number}", request, WORKFLOW, always_over)
        await load_variables(request)

    assert on_the_loop == []


async def test_a_lock_that_was_being_taken_at_a_cancel_is_released(tmp_path):
    async def hold():
        async with locked(tmp_path / "lock"):
            pass

    cancelled = asyncio.create_task(hold())
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    await asyncio.wait_for(asyncio.gather(hold(), hold()), 30)
    assert cancelled.cancelled()
