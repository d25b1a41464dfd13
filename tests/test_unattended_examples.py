"""The commands in examples/unattended are run as their schedulers would run them."""

import json
import re
from pathlib import Path

import yaml

from tests.support.manifests import output
from tests.support.programs import require_program
from tests.support.runs import bash, spend, write_workflow
from tests.support.waiting import wait_until

EXAMPLES = Path(__file__).parent.parent / "examples" / "unattended"


def shell(cli, script, status=0, **env):
    return cli.spawn("-ec", script, program=["sh"], env=env).finish(status)


def statuses(cli):
    return [run["status"] for run in cli.json("runs")]


def test_cron_starts_one_run_a_day_and_wakes_it(cli):
    write_workflow(cli, "nightly", {"id": "w", "wait": {"event": "go", "deadline_ms": 600_000}})
    jobs = re.findall(r"^[\d*]\S*(?: \S+){4} (.*)", (EXAMPLES / "crontab").read_text(), re.M)
    assert not any(re.search(r"(?<!\\)%", job) for job in jobs)
    start, wake = (job.replace(r"\%", "%") for job in jobs)
    for _ in range(2):
        shell(cli, start, status=3, PROJECT=str(cli.project))
    cli("signal", "last", "go", "--no-wait", status=None)
    shell(cli, wake)
    assert statuses(cli) == ["completed"]


def test_a_retried_pod_of_the_cron_job_starts_no_second_run(cli):
    job = yaml.safe_load((EXAMPLES / "cronjob.yaml").read_text())["spec"]["jobTemplate"]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    write_workflow(cli, "nightly", bash("a", "true"))
    cli.make_repository()
    cli.serve()
    arguments = [
        re.sub("https://.*", cli.project.as_uri(), word).replace("$(JOB_NAME)", "nightly-1")
        for word in container["args"]
    ]
    for _ in range(2):
        cli(*arguments)
    assert len(statuses(cli)) == 1
    wait_until(lambda: statuses(cli) == ["completed"])


def test_github_actions_notifies_and_sums_up_a_failed_run(cli, tmp_path):
    steps = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]["nightly"]
    *_, run, summary = steps["steps"]
    write_workflow(cli, "nightly", bash("a", spend(100, 10), "exit 1"))
    cli.write(".runtally/config.yaml", "notify: [{command: sleep 2; cat > got}]")
    shell(cli, run["run"], status=1, RUNTALLY_NOTIFY_WAIT=run["env"]["RUNTALLY_NOTIFY_WAIT"])
    assert json.loads((cli.project / "got").read_text())["event"] == "failed"
    shell(cli, summary["run"], GITHUB_STEP_SUMMARY=str(tmp_path / "summary"))
    assert "$0.00045" in (tmp_path / "summary").read_text()


def test_actionlint_accepts_the_workflow():
    assert output(require_program("actionlint"), EXAMPLES / "github-actions.yml") == ""
