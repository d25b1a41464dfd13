"""Runs whose nodes are in a pod: the real pod program, and a real executor that serves it."""

import json
import signal

import pytest

from tests.support.calls import MODELS, directive
from tests.support.runs import bash, figures, spend, states, write_workflow
from tests.support.stand_in_cluster import HUGE, StandInCluster
from tests.support.waiting import wait_until

TEAM_KEY = "the-key-of-the-team"
ARTIFACTS = "teams/default/*/runs/*/artifacts"


@pytest.fixture
def cluster(model_server, tmp_path):
    with StandInCluster(tmp_path, model_server.url) as cluster:
        cluster.secrets["providers.default"] = {"TEAM_API_KEY": TEAM_KEY}
        yield cluster


@pytest.fixture
def executor(cli, cluster, request):
    cli.env |= {"KUBECONFIG": str(cluster.kubeconfig), "ONLY_THE_EXECUTOR": "has this"}
    options = ["--launcher=kubernetes", "--pod-listen=127.0.0.1:0", "--pod-image=tools/*"]
    return cli.serve(*options, *getattr(request, "param", ()))[1]


def test_a_run_does_all_its_work_in_pods_and_leaves_none(cli, cluster, executor, tmp_path):
    ran_in = tmp_path / "ran-in"
    filter_ = f'echo "${{ONLY_THE_EXECUTOR:-a pod}}" >> {ran_in}; cat'
    first = bash(
        "first",
        'test -z "$ONLY_THE_EXECUTOR$RUNTALLY_TOKEN$KUBECONFIG"',
        f"git config filter.ours.clean '{filter_}'; echo 'made filter=ours' > .gitattributes",
        'echo "$TEAM_API_KEY" > made; echo plain > "$ARTIFACTS_DIR/plain"',
        f'ln -s {cluster.kubeconfig} "$ARTIFACTS_DIR/link"',
        spend(40, 4),
        'echo "$TEAM_API_KEY"',
    )
    body = [bash("more", "echo $LOOP_PREV.more.output x")]
    group = {"nodes": body, "until_bash": "test $more.output = ' x x'", "max_iterations": 3}
    child = {"workflow": "child", "input": "$first.output", "isolation": "worktree"}
    write_workflow(cli, "child", bash("same", 'test "$ARGUMENTS" = "$TEAM_API_KEY"', spend(60, 6)))
    write_workflow(
        cli,
        "job",
        first,
        {"id": "group", "depends_on": ["first"], "loop_group": group},
        {"id": "child", "depends_on": ["first"], **child},
        {"id": "pid", "call": "os:getpid"},
        {"id": "gate", "depends_on": ["group", "child"], "approval": {"message": "Go on?"}},
        bash("last", 'test $first.output = "$(cat made)"', depends_on=["gate"]),
        container={"image": "tools/go", "resources": {"requests": {"cpu": 2}}},
    )
    cli.write(".runtally/config.yaml", f"notify: [{{command: 'echo notice >> {ran_in}'}}]")
    cli.make_repository()

    started = cli("run", "job", "--git-url", cli.project, "--json", status=None)

    paused = started.json
    assert paused["status"] == "paused", started.stderr
    assert "`notify` is ignored" in started.stderr and not cluster.jobs
    ((job, process),) = cluster.processes.items()
    assert (paused["nodes"]["pid"]["output"], process.wait(30)) == (str(process.pid), 0)
    container = cluster.created[job]["spec"]["template"]["spec"]["containers"][0]
    assert container["image"] == "tools/go"
    assert container["resources"]["requests"] == {"cpu": "2", "memory": "1Gi"}
    # Its token is spent, and was never good for the executor's own port.
    token = {"RUNTALLY_TOKEN": cluster.secrets[job]["token"]}
    assert "no run waits" in cli(*container["args"], env=token, status=None).stderr
    assert "does not accept" in cli("show", "last", env=token, status=None).stderr

    run = cli.json("approve", "last")
    assert set(states(run).values()) == {"completed"} and figures(run["usage"]) == (100, 10, True)
    assert "2 files changed" in cli("show", "last").stdout and len(cluster.processes) == 2
    diff = cli("diff", "last").stdout
    assert "+[hidden]" in diff and TEAM_KEY not in diff + json.dumps(run)
    listed = cli("artifacts", "last").stdout
    assert "plain" in listed and "link" not in listed
    assert cli.json("fork", "last", "--from", "last")["status"] == "completed"
    for run_id in ("last", run["run_id"]):
        cli("clean", run_id, "--force")
    cli("prune", "--older-than", "0")

    assert set(ran_in.read_text().splitlines()) == {"a pod"} and not cluster.jobs
    assert {path.name for path in cli.home.glob("teams/default/*")} == {"sessions", "state"}


def test_an_agent_goes_on_when_its_pod_is_taken_away(cli, cluster, executor, model_server):
    edit = "echo x >> $ARTIFACTS_DIR/edits; until [ -e $STATE_DIR/go ]; do sleep 0.05; done"
    prompt = directive(tools=3, run=edit, hang_once="3")
    agent = {"id": "agent", "prompt": prompt, "model": MODELS["claude"], "persist_session": True}
    write_workflow(cli, "job", agent)
    command = cli.spawn("run", "job", "--empty", "--json")

    (edits,) = wait_until(lambda: list(cli.home.glob(f"{ARTIFACTS}/edits")), what="the first edit")
    cluster.evict(cluster.only_job())
    executor.process.wait_for("pod_leaving")
    (next(cli.home.glob("teams/default/state/*")) / "go").touch()
    model_server.wait_for("hanging")
    wait_until(lambda: figures(cli.json("show", "last")["usage"])[:2] == model_server.reported())
    cluster.evict(cluster.only_job(), signal.SIGKILL)
    run = command.finish().json

    # The eviction cost nothing, and the kill one response, whose end nobody saw.
    assert (len(cluster.processes), len(model_server.requests())) == (3, 5)
    assert edits.read_text().split() == ["x"] * 3
    assert figures(run["usage"]) == (*model_server.reported(), False)


def test_a_refused_key_is_to_be_mended_in_the_teams_secret(cli, executor):
    agent = {"id": "agent", "prompt": directive(fail=401), "model": MODELS["claude"]}
    write_workflow(cli, "job", agent)

    error = cli.json("run", "job", "--empty", status=1)["error"]

    assert "set ANTHROPIC_API_KEY in the Secret" in error and "auth login" not in error


@pytest.mark.parametrize("executor", [["--lease-seconds=6"]], indirect=True)
def test_pods_say_why_they_cannot_work_and_end_without_their_executor(cli, cluster, executor):
    write_workflow(cli, "other", bash("a", "true"), container={"image": "anything/else"})
    assert "allows only runtally, tools/*" in cli("run", "other", "--empty", status=None).stderr

    huge = {"resources": {"requests": {"memory": HUGE}}}
    write_workflow(cli, "huge", bash("a", "true"), container=huge)
    command = cli.spawn("run", "huge", "--empty")
    command.wait_for("Unschedulable: 1 Insufficient memory.")
    cli("cancel", "last", status=None)
    command.finish(None)
    assert not cluster.jobs

    write_workflow(cli, "killed", bash("a", "kill -9 $PPID; sleep 60"))
    run = cli.json("run", "killed", "--empty", status=1)
    assert "its pod ended: OOMKilled" in run["error"] and not run["usage"]["complete"]

    write_workflow(
        cli,
        "long",
        bash("needless", "echo $$ > pid; exec sleep 600", superseded_by=["check"]),
        bash("check", "until [ -s pid ]; do sleep 0.05; done; false"),
        bash(
            "after_the_stop",
            '! kill -0 $(cat pid) && touch "$ARTIFACTS_DIR/began" && sleep 60',
            depends_on=["needless"],
            trigger_rule="all_done",
        ),
    )
    cli("run", "long", "--empty", "--detach")
    wait_until(lambda: list(cli.home.glob(f"{ARTIFACTS}/began")))
    executor.process.send(signal.SIGSTOP)
    orphan = cluster.only_job()
    assert cluster.processes[orphan].wait(30) == 0
    executor.kill()
    executor.start()
    wait_until(lambda: orphan not in cluster.jobs, what="the sweep")
