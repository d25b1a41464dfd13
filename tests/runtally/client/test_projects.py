import pytest

from runtally.client.projects import project_root


@pytest.mark.parametrize(
    ("marks", "root"),
    [
        ([], "home/repo/app/src"),
        (["home/repo/.git"], "home/repo"),
        (["home/repo/.git", "home/repo/app/.archon"], "home/repo/app"),
        (["home/.runtally", "home/repo/.git"], "home/repo"),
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
    public.chmod(0o1777)
    monkeypatch.setenv("HOME", str(public / "home"))
    assert project_root(start) == public / root
