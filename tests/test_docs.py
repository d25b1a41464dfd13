"""Runs the ```sh blocks of the README and the docs: one shell a page, in a copy of examples/.

- A command that should not exit with 0 ends in a comment such as `# exits 1`.
- A block in another language whose first line is `# some/path.ext` is written to that path.
- The default ports become free ones, and each PostgreSQL URL becomes a new database.
- A page that uses the services without starting them is given a running pair.
- The tutorial starts in an empty folder, and its agent talks to the stand-in model server.
"""

import json
import os
import re
import shlex
import shutil
import signal
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.programs import require_program
from tests.support.waiting import free_port

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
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


@contextmanager
def shell_running(cli, script):
    shell = cli.spawn("-c", PRELUDE + script, program=["bash"])
    try:
        yield shell
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.popen.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and any(steps(page))],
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

    with shell_running(cli, script) as shell:
        shell.finish()


def test_the_tutorial_ends_in_a_merged_change(cli, model_server):
    cli.git("config", "--global", "user.name", "Test")
    cli.git("config", "--global", "user.email", "test@example.invalid")
    work = (
        "echo 'import sys; print(\"Hello,\", sys.argv[1])' > greet.py;"
        "printf 'from unittest import *\\nclass T(TestCase):\\n def test(_): pass' > test_it.py;"
        "git add --all; git commit --message 'Add greet.py'"
    )
    # The plan scripts the agent that follows it. Escaped, it does not script the planner too.
    plan = f"[[model tag=implement tools=1 run={json.dumps(work)} hang_once=2]]"
    cli.env["SCRIPT"] = "[[model say={}]]".format(json.dumps(plan).replace("[", r"\u005b"))
    script = re.sub(
        r'(runtally run change ")(.*)', r"\1$SCRIPT \2 || test $? = 3", "".join(steps(TUTORIAL))
    )

    with shell_running(cli, script) as shell:
        model_server.wait_for("hanging")
        shell.interrupt()
        finished = shell.finish()

    printed = finished.stdout
    assert "waiting for" not in finished.stderr
    assert "≥" in printed
    assert '+import sys; print("Hello,", sys.argv[1])' in printed
    assert "\nHello, Ada\n" in printed
    assert len(model_server.requests("implement")) == 3, "only the cut response is paid for again"
    assert len(cli.git("worktree", "list", cwd=cli.project / "greeter").splitlines()) == 1


def test_make_targets_exist():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    commands = "".join(
        text for page in PAGES for language, text in blocks(page) if language == "sh"
    )
    named = set(re.findall(r"^make ([\w-]+)", commands, re.MULTILINE))
    assert named <= targets


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    """The file and the anchor, if any, of each link that stays in the repository."""
    found = re.findall(
        r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))
    )
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples" / "README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert set(PAGES) - {index} <= {file for file, _ in links(index)}
