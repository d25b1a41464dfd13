import pytest

from runtally.client.projects import project_root


@pytest.mark.parametrize(
    ("marks", "root"),
    [
        ([], "home/repo/app/src"),
        (["home/repo/.git"], "home/repo"),
        (["home/repo/.git", "home/repo/app/.archon"], "home/repo/app"),
        (["home/.runtally", "home/repo/.git"], "home/repo"),
        (["home/repo/.git", "home/repo/app/.git"], "home/repo"),
        (["home/.archon"], "home/repo/app/src"),
        ([".runtally"], "home/repo/app/src"),
    ],
)
def test_the_nearest_project_that_is_neither_personal_nor_public(
    tmp_path, monkeypatch, marks, root
):
    public = tmp_path / "public"
    start = public / "home/repo/app/src"
    for folder in (start, *(public / mark for mark in marks)):
        folder.mkdir(parents=True)
    if "home/repo/.git" in marks:
        (public / "home/repo/.git/HEAD").touch()
    public.chmod(0o1777)
    monkeypatch.setenv("HOME", str(public / "home"))
    assert project_root(start) == public / root


def test_a_home_behind_a_link_is_no_project_either(tmp_path, monkeypatch):
    start = tmp_path / "real/notes"
    for folder in (start, tmp_path / "real/.archon", tmp_path / "real/.runtally"):
        folder.mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    monkeypatch.setenv("HOME", str(tmp_path / "link"))
    monkeypatch.setenv("RUNTALLY_HOME", str(tmp_path / "link/.runtally"))
    assert project_root(start) == start
