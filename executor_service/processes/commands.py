"""How bash, uv and bun are started, so that values and scripts of any size reach them."""

import os
import shlex
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from executor_service.processes.environment import inherited_environment
from executor_service.processes.running import HANDED_FD_VARIABLE, Command
from service_kit.errors import InvalidArgument

# Linux takes at most 128 KiB in one argument or variable.
_STRING_LIMIT_BYTES = 120_000
# The rest of the system's limit is for the inherited environment and the programs a node starts.
_ENVIRONMENT_LIMIT_BYTES = min(os.sysconf("SC_ARG_MAX") // 4, 512 << 10)
_LAUNCHERS = Path(__file__).with_name("launchers")
_CODE_VARIABLE = "RUNTALLY_CODE"


class Script(Struct, frozen=True):
    """Inline code with its values, or the path of a file."""

    code: str = ""
    values: Sequence[tuple[str, bool]] = ()
    path: str = ""


def bash_command(code: str, variables: Mapping[str, str], directory: Path) -> Command:
    environment, oversized = _fit_environment(variables, directory)
    if not _fits(code):
        oversized[_CODE_VARIABLE] = code
        code = f'eval "${_CODE_VARIABLE}"'
    if oversized:
        reads = "".join(f"LC_ALL=C IFS= read -rd '' {shlex.quote(name)}; " for name in oversized)
        fd = HANDED_FD_VARIABLE
        # On the script's first line, so that line numbers stay right.
        code = f'{{ {reads}}} <&"${fd}"; eval "exec ${fd}<&-"; unset {fd}; {code}'
    handed = b"".join([os.fsencode(value) + b"\0" for value in oversized.values()])
    return Command(["bash", "-c", "--", code], environment, directory, "install it", handed)


def uv_command(
    script: Script, dependencies: Sequence[str], variables: Mapping[str, str], directory: Path
) -> Command:
    environment, oversized = _fit_environment(variables, directory)
    argv = ["uv", "run", *(f"--with={dependency}" for dependency in dependencies)]
    hint = "`runtime: uv` needs it, and `pip install uv` installs it"
    if script.path and not oversized:
        return Command([*argv, script.path], environment, directory, hint)
    if script.path and b"# /// script" in Path(script.path).read_bytes():
        argv += ["--no-project", "--with-requirements", script.path]
    argv += ["python", "-c", _python_launcher()]
    handed = _handed(oversized, script.values, code=script.code, path=script.path)
    return Command(argv, environment, directory, hint, handed)


def bun_command(script: Script, variables: Mapping[str, str], directory: Path) -> Command:
    environment, oversized = _fit_environment(variables, directory)
    argv = ["bun", "--no-env-file"]
    handed = stdin = b""
    if oversized or script.values:
        argv += [f"--preload={_LAUNCHERS / 'bun_preload.js'}"]
        handed = _handed(oversized, script.values)
    if script.path:
        argv += ["run", script.path]
    elif _fits(script.code):
        argv += [f"--eval={script.code}"]
    else:
        argv += ["run", "-"]
        stdin = script.code.encode()
    hint = "`runtime: bun` needs it, and `npm install -g bun` installs it"
    return Command(argv, environment, directory, hint, handed, stdin)


def _fit_environment(
    variables: Mapping[str, str], directory: Path
) -> tuple[dict[str, str], dict[str, str]]:
    """The whole environment of a process, and the variables that do not fit in it."""
    environment = inherited_environment()
    environment["PWD"] = str(directory)
    oversized = {}
    room = _ENVIRONMENT_LIMIT_BYTES
    for name, value in sorted(variables.items(), key=lambda item: len(item[1])):
        if "\0" in value:
            raise InvalidArgument(f"${name} holds a NUL character, which no variable can")
        size = len(name) + len(os.fsencode(value))
        if size <= min(room, _STRING_LIMIT_BYTES):
            environment[name] = value
            room -= size
        else:
            oversized[name] = value
            environment.pop(name, None)
    return environment, oversized


def _fits(argument: str) -> bool:
    return len(os.fsencode(argument)) <= _STRING_LIMIT_BYTES


def _handed(oversized: Mapping[str, str], values: object, **more: str) -> bytes:
    return msgspec.json.encode({"environment": oversized, "values": values, **more})


@cache
def _python_launcher() -> str:
    return (_LAUNCHERS / "python_launcher.py").read_text()
