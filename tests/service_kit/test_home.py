from concurrent.futures import ThreadPoolExecutor

import platformdirs
import pytest
from platformdirs.macos import MacOS

from service_kit.errors import FailedPrecondition, InvalidArgument
from service_kit.home import create_private_file, home_dir, private_dir


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [("state", "state"), ("~/state", "me/state")],
)
def test_the_home_is_read_as_a_shell_would(chosen, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    monkeypatch.setenv("RUNTALLY_HOME", chosen)
    assert home_dir() == tmp_path / expected


def test_the_home_of_no_user_is_refused_and_not_made_a_folder_named_tilde(monkeypatch):
    monkeypatch.setenv("RUNTALLY_HOME", "~no-such-user/x")
    with pytest.raises(InvalidArgument, match=r"RUNTALLY_HOME .* ~no-such-user is no user's home"):
        home_dir()


def test_a_file_in_the_place_of_a_folder_is_called_that(tmp_path):
    (tmp_path / "state").touch()
    with pytest.raises(FailedPrecondition, match="state is a file"):
        private_dir(tmp_path / "state")


def test_racing_creators_all_see_one_whole_file(tmp_path):
    path = tmp_path / "new" / "token"

    def create_and_read(number):
        create_private_file(path, b"token %d" % number)
        return path.read_bytes()

    with ThreadPoolExecutor(8) as threads:
        (seen,) = set(threads.map(create_and_read, range(8)))
    assert seen.startswith(b"token ") and list(path.parent.iterdir()) == [path]


@pytest.fixture
def mac_data_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("RUNTALLY_HOME")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(platformdirs, "PlatformDirs", MacOS)
    return tmp_path / "Library/Application Support/runtally"


def test_the_home_on_macos_has_no_space(mac_data_folder, tmp_path):
    assert home_dir() == tmp_path / ".local/share/runtally"
    assert not mac_data_folder.exists()


def test_what_the_first_release_stored_on_macos_is_found_under_both_paths(mac_data_folder):
    create_private_file(mac_data_folder / "executor.db", b"runs")
    assert " " not in str(home_dir())
    assert (home_dir() / "executor.db").samefile(mac_data_folder / "executor.db")
