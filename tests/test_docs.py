"""Runs the ```sh blocks of the README and the docs: one shell a page, in a copy of examples/.

- A command that should not exit with 0 ends in a comment such as `# exits 1`.
- A block in another language whose first line is `# some/path.ext` is written to that path.
- The default ports become free ones, and each PostgreSQL URL becomes a new database.
- A page that uses the services without starting them is given a running pair.
"""

import os
import re
import shlex
import shutil
import signal
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.programs import require_program
from tests.support.waiting import free_port

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DEFAULT_PORTS = {"executor": "50051", "accounting": "50052"}
# They build, install or deploy the project itself, which the CI script and the deploy checks do.
RUN_ELSEWHERE = ("make", "pip", "uv", "kubectl", "docker")

BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w./-]+\.\w+)\n")
EXPECTED_STATUS = re.compile(r"^(\S.*?) +# .*\bexits (\d+)\b.*$", re.MULTILINE)
SERVE = re.compile(r"^.*\bruntally serve (accounting|executor)\b.*&(?: +#.*)?$", re.MULTILINE)
USES_SERVICES = re.compile(r":5005[12]\b|\$\{?RUNTALLY_(EXECUTOR|ACCOUNTING)\b")
POSTGRES_URL = re.compile(r"postgres(?:ql)?://[^\s'\"]*")
OTHER_HOST = re.compile(r"\w+://(?!localhost|127\.0\.0\.1|/|\$)\S+")
PRELUDE = """
set -eo pipefail
trap 'echo "line $LINENO failed: $BASH_COMMAND" >&2' ERR
until_listening() {
  until (: < "/dev/tcp/127.0.0.1/$1") 2> /dev/null; do kill -0 $!; sleep 0.05; done
}
"""


def blocks(page):
    return [
        (language, textwrap.dedent(text)) for _, language, text in BLOCK.findall(page.read_text())
    ]


def runs_here(language, text):
    return (
        language == "sh"
        and shlex.split(text.replace("\\\n", ""), comments=True)[0] not in RUN_ELSEWHERE
    )


def steps(page):
    for language, text in blocks(page):
        if runs_here(language, text):
            yield EXPECTED_STATUS.sub(r'status=0; { \1; } || status=$?; test "$status" = \2', text)
        elif language != "sh" and (named := FILE_NAME.match(text)):
            path = Path(named[1])
            yield f"mkdir -p {path.parent}; cat > {path} <<'END_OF_FILE'\n{text}END_OF_FILE\n"


def waiting_for_servers(script):
    def start_and_wait(command):
        default = f"127.0.0.1:{DEFAULT_PORTS[command[1]]}"
        port = re.search(r"--listen[ =]\S*?(\d+)(?:\s|$)", f"{command[0]} --listen {default}")[1]
        return f"RUNTALLY_LISTEN={default} {command[0]}\nuntil_listening {port}"

    return SERVE.sub(start_and_wait, script.replace("\\\n", ""))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(runs_here(*block) for block in blocks(page))],
    ids=lambda page: page.name,
)
def test_commands_work(page, cli, request):
    shutil.copytree(ROOT / "examples", cli.project, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", cli.project / "examples")
    cli.make_repository()
    script = "".join(steps(page))
    if "grpcurl" in script:
        require_program("grpcurl")
    ports = {service: free_port() for service in DEFAULT_PORTS}
    if SERVE.search(script.replace("\\\n", "")):
        script = waiting_for_servers(script)
    elif USES_SERVICES.search(script):
        accounting, executor = cli.serve()
        ports = {"executor": executor.port, "accounting": accounting.port}
    for service, default in DEFAULT_PORTS.items():
        script = re.sub(rf"\b{default}\b", str(ports[service]), script)
    script = script.replace(":4318", f":{free_port()}")
    for url in sorted(set(POSTGRES_URL.findall(script)), key=len, reverse=True):
        database = request.getfixturevalue("postgres").create_database()
        script = re.sub(re.escape(url) + r"(?![^\s'\"])", database, script)
    commands = "".join(text for language, text in blocks(page) if runs_here(language, text))
    assert not OTHER_HOST.findall(POSTGRES_URL.sub("", commands)), "examples stay on this machine"

    shell = cli.spawn("-c", PRELUDE + script, program=["bash"])
    try:
        shell.finish()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.popen.pid, signal.SIGKILL)


def test_make_targets_exist():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    commands = "".join(
        text for page in PAGES for language, text in blocks(page) if language == "sh"
    )
    named = set(re.findall(r"^make ([\w-]+)", commands, re.MULTILINE))
    assert named <= targets


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    links = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", re.sub(r"`[^`\n]*`", "", prose))
    assert [link for link in links if not (page.parent / link).exists()] == []
