import zipfile

import pytest

from executor_service.graph.model import ProjectSettings
from executor_service.graph.outcomes import Completed
from service_kit.errors import RuntallyError
from tests.support.programs import require_program
from tests.support.steps import run_node

RUNTIMES = pytest.mark.parametrize("runtime", ["uv", "bun"])
SUFFIX = {"uv": "py", "bun": "ts"}
COMMENT = {"uv": "#", "bun": "//"}
# Imports a neighbour, starts a child, and prints the length of the message and an input.
PROBE = {
    "uv": (
        "import os, subprocess, neighbour\n"
        "subprocess.run(['true'], check=True)\n"
        "print(neighbour.word, len(os.environ['ARGUMENTS']), os.environ['INPUTS_N'])\n"
    ),
    "bun": (
        "import { word } from './neighbour'\n"
        "import { execSync } from 'node:child_process'\n"
        "execSync('true')\n"
        "const size: number = process.env.ARGUMENTS!.length\n"
        "console.log(`${word} ${size} ${Bun.env.INPUTS_N}`)\n"
    ),
}
NEIGHBOUR = {"uv": "word = 'near'", "bun": "export const word = 'near'"}


async def run_script(runtime, script, directory, *arguments, keys=None, **options):
    require_program(runtime)
    keys = {"script": script, "runtime": runtime, **(keys or {})}
    return await run_node(keys, directory, *arguments, **options)


@RUNTIMES
@pytest.mark.parametrize("size", [5, 1_000_000])
@pytest.mark.parametrize("named", [False, True])
async def test_scripts_and_messages_of_any_size(runtime, size, named, tmp_path):
    project = tmp_path / "a project"
    script = f"{COMMENT[runtime]}{'.' * size}\n{PROBE[runtime]}"
    folder = ".runtally/scripts/" if named else ""
    files = {f"{folder}neighbour.{SUFFIX[runtime]}": NEIGHBOUR[runtime]}
    if named:
        files[f"{folder}probe.{SUFFIX[runtime]}"] = script
    outcome = await run_script(
        runtime,
        "probe" if named else script,
        project,
        {"a": '{"n": 2}'},
        keys={"with": {"n": "$a.output.n"}},
        files=files,
        message="m" * size,
        inputs={"n": "hidden"},
    )
    assert outcome == Completed(f"near {size} 2")


async def test_inline_python_is_an_ordinary_main_module(tmp_path):
    script = (
        "import pickle, sys\n"
        "class Point:\n    x: int\n"
        "pickle.loads(pickle.dumps(Point()))\n"
        "print(__name__, Point.__annotations__['x'], 'json' in dir(), repr(sys.stdin.read()))\n"
    )
    outcome = await run_script("uv", script, tmp_path)
    assert outcome == Completed("__main__ <class 'int'> False ''")


async def test_a_python_error_shows_only_the_scripts_own_lines(tmp_path):
    outcome = await run_script("uv", "x = 1\nraise ValueError('$a.output')", tmp_path, {"a": "bad"})
    assert outcome.error.count("File ") == 1
    assert "line 2" in outcome.error
    assert outcome.error.endswith("ValueError: bad")


async def test_files_of_the_project_do_not_break_the_launcher(tmp_path):
    files = {f"{name}.py": "raise SystemExit('shadowed')" for name in ("token", "ast", "json")}
    outcome = await run_script("uv", "print($a.output + 1)", tmp_path, {"a": "1"}, files=files)
    assert outcome == Completed("2")


async def test_deps_are_installed_for_the_script(tmp_path):
    wheel = tmp_path / "extra-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("extra.py", "word = 'installed'")
        archive.writestr(
            "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1"
        )
        archive.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("extra-1.dist-info/RECORD", "")
    outcome = await run_script(
        "uv",
        "import extra; print(extra.word)",
        tmp_path,
        keys={"deps": [str(wheel)]},
        settings=ProjectSettings(env={"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "cache")}),
    )
    assert outcome == Completed("installed")


async def test_bun_does_not_load_the_projects_dotenv(tmp_path):
    script = "console.log(process.env.SECRET ?? 'unset')"
    outcome = await run_script("bun", script, tmp_path, files={".env": "SECRET=1"})
    assert outcome == Completed("unset")


@RUNTIMES
async def test_a_missing_runtime_says_how_to_get_it(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntallyError, match=f"{runtime} is not on PATH.*install"):
        await run_node({"script": "a()", "runtime": runtime}, tmp_path)
