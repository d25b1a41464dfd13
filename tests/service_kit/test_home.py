from concurrent.futures import ThreadPoolExecutor

import pytest

from service_kit.home import create_private_file, home_dir


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [("state", "state"), ("~/state", "me/state"), ("~no-such-user/x", "~no-such-user/x")],
)
def test_the_home_is_read_as_a_shell_would(chosen, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    monkeypatch.setenv("RUNTALLY_HOME", chosen)
    assert home_dir() == tmp_path / expected


def test_racing_creators_all_see_one_whole_file(tmp_path):
    path = tmp_path / "new" / "token"

    def create_and_read(number):
        create_private_file(path, b"token %d" % number)
        return path.read_bytes()

    with ThreadPoolExecutor(8) as threads:
        (seen,) = set(threads.map(create_and_read, range(8)))
    assert seen.startswith(b"token ") and list(path.parent.iterdir()) == [path]
