"""Tests with projects run in new processes, since the first project of a process is special."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from executor_service.functions.importing import import_from_project

STEPS = """
import helper
import folder.part
from package import inner

def run():
    import late
    return helper.name, folder.part.name, inner.name, late.name
"""


def make_project(directory):
    files = {
        "steps.py": STEPS,
        "package/__init__.py": "",
        "package/inner.py": "from .deep import name",
    }
    for path in ("helper.py", "late.py", "code.py", "folder/part.py", "package/deep.py"):
        files[path] = f"name = {directory.name!r}\nclass Thing: ..."
    for path, text in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)


@pytest.fixture
def run(tmp_path):
    for name in ("one", "two"):
        make_project(tmp_path / name)

    def run(code):
        prelude = (
            "from pathlib import Path\n"
            "from executor_service.functions.importing import import_from_project as load\n"
            "one, two = Path('one').resolve(), Path('two').resolve()\n"
        )
        command = [sys.executable, "-c", prelude + code]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    return run


def test_two_projects_keep_their_own_modules(run):
    code = "a, b = load('steps', one), load('steps', two); print(*b.run(), *a.run())"
    assert run(code) == ["two"] * 4 + ["one"] * 4


def test_the_first_project_is_imported_under_its_usual_names(run):
    code = (
        "import pickle; m = load('helper', one); print(m.__name__, bool(pickle.dumps(m.Thing())))"
    )
    assert run(code) == ["helper", "True"]


def test_a_module_may_share_a_name_with_the_standard_library_and_hides_nothing(run):
    code = "print(load('code', one).name); import code; print(code.interact.__name__)"
    assert run(code) == ["one", "interact"]


def test_installed_modules_are_found_with_and_without_a_project(run):
    code = "print(load('json', one).__name__, load('json', None).__name__)"
    assert run(code) == ["json", "json"]


def test_two_nodes_can_import_at_once(monkeypatch):
    # Python drops each None from its cache, and fails if another thread has dropped it first.
    slow = SimpleNamespace(invalidate_caches=lambda: time.sleep(0.1))
    with ThreadPoolExecutor(2) as threads:
        monkeypatch.setattr(sys, "path_importer_cache", {"/slow": slow, "/missing": None})
        assert list(threads.map(import_from_project, ["sys"] * 2, [None] * 2)) == [sys, sys]
