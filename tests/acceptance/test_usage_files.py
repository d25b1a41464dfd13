"""What a script reports is counted in full, or the figure is marked as a lower bound."""

import sys

from tests.acceptance.test_full_disk import disk  # noqa: F401
from tests.support.runs import bash, figures, spend, write_workflow

# A background job ends with the test, or after a minute.
HOLD = 'for _ in $(seq 600); do [ -e "$HOME/go" ] && break; sleep 0.1; done'
REPORTER = """
import os, pathlib, time
for _ in range(600):
    if pathlib.Path.home().joinpath("go").exists():
        break
    time.sleep(0.1)
with open(os.environ["RUNTALLY_USAGE_FILE"], "a") as file:
    print('{"input_tokens": 100, "output_tokens": 10}', file=file)
"""


def usage_of_nodes(run):
    return {name: figures(node["usage"]) for name, node in run["nodes"].items()}


def test_a_report_that_may_be_lost_marks_the_figure(cli):
    one, quiet = spend(100, 10), ">/dev/null 2>&1"
    cli.write("reporter.py", REPORTER)
    write_workflow(
        cli,
        "w",
        bash("appends", one, one, one),
        bash("overwrites", *[one.replace(">>", ">")] * 3),
        bash("removes", 'rm "$RUNTALLY_USAGE_FILE"'),
        bash("late", one, f"( {HOLD}; {one} ) {quiet} &"),
        bash("late-file", f"{sys.executable} reporter.py {quiet} &"),
        bash("late-module", f"set -m; {sys.executable} -m reporter {quiet} &"),
        bash("server", f"( {HOLD} ) {quiet} &"),
        bash("killed", "sh -c 'kill -9 $$'", "exit $?"),
        bash("killed-and-ignored", "sh -c 'kill -9 $$'", "true"),
        bash("timed-out", one, "timeout 0.1 sleep 60"),
        bash("fails", one, "exit 1"),
    )
    try:
        run = cli.json("run", "w", status=1)
    finally:
        cli.write(f"{cli.env['HOME']}/go", "")
    assert usage_of_nodes(run) == {
        "appends": (300, 30, True),
        "overwrites": (100, 10, False),
        "removes": (None, None, False),
        "late": (100, 10, False),
        "late-file": (None, None, False),
        "late-module": (None, None, False),
        "server": (0, 0, True),
        "killed": (None, None, False),
        "killed-and-ignored": (None, None, False),
        "timed-out": (100, 10, False),
        "fails": (100, 10, True),
    }


def test_a_report_after_the_end_of_its_node_is_counted(cli):
    cli.write("reporter.py", REPORTER + "pathlib.Path('reported').touch()\n")
    cli.write("server.py", "import reporter\n")
    wait = 'touch "$HOME/go"; until [ -e reported ]; do sleep 0.05; done; sleep 1'
    write_workflow(
        cli,
        "w",
        bash("late", f"{sys.executable} server.py >/dev/null 2>&1 &"),
        bash("next", wait, depends_on=["late"]),
    )
    assert figures(cli.json("run", "w")["usage"]) == (100, 10, False)


def test_a_million_stray_lines_fail_the_node(cli):
    flood = 'yes stray | head -n 1000000 >> "$RUNTALLY_USAGE_FILE"'
    write_workflow(cli, "w", bash("a", spend(40, 4), flood, "sleep 600"), bash("b", flood))
    finished = cli("run", "w", "--json", status=1)
    for node in finished.json["nodes"].values():
        assert node["state"] == "failed" and "1,000 lines that are not" in node["error"]
    assert figures(finished.json["usage"]) == (40, 4, False)
    assert len(finished.stderr) < 1_000_000


def test_a_disk_that_is_full_for_a_while_marks_the_figure(cli, disk):  # noqa: F811
    cli.env["RUNTALLY_HOME"] = str(disk.path / "home")
    # The file's first block is filled exactly, so a failed append leaves no part of a line.
    fill_block = """printf '%4091s\\n' '' >> "$RUNTALLY_USAGE_FILE" """
    lost = f"{spend(100, 10)} || touch lost"
    free = f"sleep 1; rm {disk.path}/filler"
    write_workflow(cli, "w", bash("a", fill_block, disk.fill_command, lost, free, spend(100, 10)))
    run = cli.json("run", "w")
    assert (cli.project / "lost").exists()
    assert figures(run["usage"]) == (100, 10, False)
