import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from executor_service.providers.codex.workspace import MountPoints, _mount_points_in

NAMES = {".git", ".codex", ".agents", ".aws"}


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_calls_that_come_and_go_always_have_their_mount_points(tmp_path):
    def call(_):
        with _mount_points_in(tmp_path):
            return names_in(tmp_path) & names_in(tmp_path)

    with ThreadPoolExecutor(3) as calls:
        assert list(calls.map(call, range(1500))) == [NAMES] * 1500
    assert names_in(tmp_path) == set()


async def test_a_users_own_folders_links_and_locks_are_left_alone(tmp_path):
    (tmp_path / ".agents").mkdir()
    (tmp_path / ".aws").symlink_to("missing")
    async with aclosing(MountPoints()) as mount_points:
        await mount_points.keep_in([tmp_path / "missing", tmp_path])
        assert names_in(tmp_path) == NAMES
        subprocess.run(["flock", "--nonblock", tmp_path, "true"], check=True)
    assert names_in(tmp_path) == {".agents", ".aws"}


def test_a_call_is_still_seen_after_a_clean_has_removed_its_mount_points(tmp_path):
    with _mount_points_in(tmp_path):
        for name in NAMES:
            (tmp_path / name).rmdir()
        with _mount_points_in(tmp_path):
            pass
        assert names_in(tmp_path) == NAMES
    assert names_in(tmp_path) == set()
