"""Runs the runbook's own backup and restore commands around a run that failed half-way."""

import os
import re
import shutil

from tests.support.manifests import DEPLOY

WORKFLOW = """
nodes:
  - id: a
    bash: |
      echo ran >> a-ran
      echo '{"model": "m", "input_tokens": 40, "output_tokens": 4}' >> "$RUNTALLY_USAGE_FILE"
      echo plan
  - id: b
    depends_on: [a]
    bash: |
      test -e fixed || exit 1
      echo '{"model": "m", "input_tokens": 60, "output_tokens": 6}' >> "$RUNTALLY_USAGE_FILE"
      echo got $a.output
"""


def steps(heading):
    section = (DEPLOY.parent / "docs" / "runbook.md").read_text().split(f"### {heading}\n")[1]
    return re.findall(r"```bash\n(.*?)```", section.split("\n#")[0], re.DOTALL)


def check_backup_and_restore(cli, heading, lose_everything):
    backup, restore = steps(heading)
    cli.workflow("two", WORKFLOW)
    run_id = cli.json("run", "two", status=1)["run_id"]
    cli.spawn("-ec", backup, program=["bash"]).finish()
    lose_everything()
    cli.spawn("-ec", restore, program=["bash"]).finish()
    cli.write("fixed", "")
    run = cli.json("resume", run_id)
    usage = run["metadata"]["usage"]
    assert (usage["input_tokens"], usage["output_tokens"], usage["complete"]) == (100, 10, True)
    assert run["nodes"]["b"]["output"] == "got plan"
    assert (cli.project / "a-ran").read_text() == "ran\n"


def test_sqlite(cli):
    check_backup_and_restore(cli, "SQLite", lambda: shutil.rmtree(cli.home))


def test_postgresql(cli, postgres, postgres_url):
    cli.env["PATH"] = f"{postgres.programs}{os.pathsep}{cli.env['PATH']}"
    cli.env["RUNTALLY_DB"] = postgres.create_database()
    check_backup_and_restore(cli, "PostgreSQL", lambda: cli.env.update(RUNTALLY_DB=postgres_url))
