"""What `make check-cluster` shows. It runs inside tests/tools/one_node_cluster.sh."""

import json
import operator
import os
import subprocess
import time
from base64 import b64decode
from collections import Counter

import pytest
import requests

from tests.cluster.outside import HOST, HoldingModels, git_host
from tests.cluster.site import (
    SERVICES,
    TEAMS,
    TOOLCHAIN,
    Site,
    await_rollouts,
    kubectl,
    listed,
    load_images,
    name_of,
    patiently,
    pods_of,
    provider_key,
)
from tests.support.calls import AGENTS, MODELS, directive
from tests.support.manifests import output
from tests.support.postgres import Postgres

# Fewer make for a quicker try.
AGENT_RUNS = int(os.environ.get("AGENT_RUNS", "20"))
COMPLETED = "RUN_STATUS_COMPLETED"


@pytest.fixture(scope="module")
def models():
    with HoldingModels(host=HOST) as server:
        yield server


@pytest.fixture(scope="module")
def postgres():
    load_images()
    with Postgres(durable=False, host=HOST) as server:
        yield server


@pytest.fixture(scope="module")
def deploy(postgres, models, tmp_path_factory):
    return lambda overlay: Site(
        overlay, tmp_path_factory.mktemp(overlay), postgres.create_database(), models.url
    ).deployed()


@pytest.fixture(scope="module")
def site(deploy):
    with deploy("production") as site:
        yield site


def agent(node_id, provider, **script):
    prompt = directive(**script)
    return {"id": node_id, "provider": provider, "model": MODELS[provider], "prompt": prompt}


def tokens_of(totals):
    return int(totals["input_tokens"]), int(totals["output_tokens"])


def await_nothing_left():
    patiently(lambda: not listed("jobs,pods,secrets", "runtally/run"), "the runs' objects to go")


def test_the_dev_overlay_runs_and_resumes_a_workflow(deploy, models):
    """It comes first, because both overlays use one namespace."""
    with deploy("dev") as site:
        test_a_failure_and_a_resume_count_each_token_once(site, models)


def test_a_failure_and_a_resume_count_each_token_once(site, models):
    tag = f"resume-{site.overlay}"
    nodes = [
        agent("a", "claude", tag=tag, out=4, **{"in": 40}),
        {"id": "fails-once", "bash": "test -e tried || { touch tried; exit 1; }"},
        agent("b", "claude", tag=tag, out=6, **{"in": 60}),
    ]
    run = site.start(nodes, wait=True)
    assert (run["status"], tokens_of(run["metadata"]["usage"])) == ("RUN_STATUS_FAILED", (40, 4))

    run = site.call("executor", "ResumeRun", run_id=run["run_id"], wait=True)["run"]

    usage = site.call("accounting", "GetRunUsage", run_id=run["run_id"])["usage"]
    assert (run["status"], run["metadata"]["usage"]) == (COMPLETED, usage)
    assert (tokens_of(usage), usage["cost_usd"], usage["complete"]) == ((100, 10), "0.00045", True)
    assert len(models.bill(tag)["requests"]) == 2


def test_each_agent_edits_a_file_and_commits_it(site, tmp_path):
    nodes = [
        agent(name, name, tools=1, run=f"echo {name} >> notes && git commit -am {name}")
        for name in AGENTS
    ]
    nodes.append({"id": "push", "bash": 'git push origin "HEAD:refs/heads/$ARGUMENTS"'})
    git = ["git", "-C", tmp_path / "project"]
    with git_host(tmp_path / "project") as url:
        # Only blue has a git Secret.
        for team, author in (("red", "runtally"), ("blue", "Team Blue")):
            run = site.start(nodes, team, message=team, workspace={"git_url": url}, wait=True)
            assert run["status"] == COMPLETED, run
            assert output(*git, "show", f"{team}:notes") == "start\nclaude\ncodex\n"
            commits = output(*git, "log", "--format=%s by %an", f"main..{team}").splitlines()
            assert commits == [f"codex by {author}", f"claude by {author}"]


def test_a_first_node_starts_within_5_seconds(site):
    def seconds():
        asked_at = time.time()
        run = site.start([{"id": "clock", "bash": "date +%s.%N"}], wait=True)
        return float(site.outputs(run)["clock"]) - asked_at

    fastest, median, slowest = sorted(seconds() for _ in range(3))
    print(f"\nFirst node after {median:.1f} s; the median of 3, {fastest:.1f} to {slowest:.1f}")
    assert median < 5


def test_every_listener_has_tls_and_nothing_else(site):
    token, ca = site.tokens["operator"], str(site.authority.cert)
    for service, method in (("executor", "ListRuns"), ("accounting", "ListBudgets")):
        assert site.grpcurl(service, method, {}, token).returncode == 0
        assert "unknown authority" in site.grpcurl(service, method, {}, token, []).stderr
        plain = site.grpcurl(service, method, {}, token, ["-plaintext", "-connect-timeout=2"])
        assert "Failed to dial" in plain.stderr
    with requests.Session() as web:
        web.trust_env, web.verify = False, ca
        otlp, bearer = "runtally-accounting.runtally:4318/v1/logs", f"Bearer {token}"
        assert web.post(f"https://{otlp}", json={}, headers={"Authorization": bearer}).ok
        dashboard = "runtally-dashboard.runtally:50080"
        page = web.get(f"https://{dashboard}", headers={"Host": "runtally.example"})
        assert "sign in" in page.text.lower()
        for address in (otlp, dashboard):
            with pytest.raises(requests.ConnectionError):
                web.get(f"http://{address}")


def test_the_price_file_applies_and_retention_keeps_the_totals(site):
    prices = {"prices.yaml": "models: {ours: {input: 1000000, output: 0}}"}
    kubectl("patch", "configmap/runtally-prices", "--patch", json.dumps({"data": prices}))
    for pod in pods_of("accounting"):
        # A change to a pod makes the kubelet refresh its files now, not within a minute.
        kubectl("annotate", "pod", pod, "prices=changed")
        read = ["exec", pod, "--", "cat", "/etc/runtally/prices/prices.yaml"]
        patiently(lambda read=read: "ours" in kubectl(*read), "the new price file")
    report = json.dumps({"model": "ours", "input_tokens": 3, "output_tokens": 0})
    spends = {"id": "a", "bash": f"echo '{report}' > $RUNTALLY_USAGE_FILE; echo text"}
    run = site.start([spends], wait=True)
    assert site.outputs(run) == {"a": "text"}

    kubectl("set", "env", "cronjob/runtally-retention", "WORKSPACE_DAYS=0", "OUTPUT_DAYS=0")
    kubectl("create", "job", "retention", "--from=cronjob/runtally-retention")
    conditions = ["get", "job/retention", "--output=jsonpath={.status.conditions[*].reason}"]
    ended = patiently(lambda: kubectl(*conditions), "the end of the Job")

    assert "CompletionsReached" in ended, kubectl("logs", "job/retention")
    assert site.outputs(run) == {"a": ""}
    assert site.call("accounting", "GetRunUsage", run_id=run["run_id"])["usage"]["cost_usd"] == "3"


def test_a_run_finds_nothing_of_the_executor_or_of_another_run(site):
    writes = {"id": "write", "bash": 'echo "work-of-$ARGUMENTS" | tee mine "$STATE_DIR/ours"'}
    earlier = {team: site.start([writes], team, message=team, wait=True) for team in TEAMS}
    assert {run["status"] for run in earlier.values()} == {COMPLETED}
    wanted = {
        "own key": provider_key("red"),
        "own team's state": "work-of-red",
        "other team's key": provider_key("blue"),
        "other team's work": "work-of-blue",
        "other team's git config": "Team Blue",
        "database": site.database_url.partition("@")[0],
        "executor's token": site.tokens["executor"],
        "TLS key": "BEGIN PRIVATE KEY",
    }
    places = "/proc/[0-9]*/{environ,cmdline} /etc/runtally /home /run /tmp /var/lib/runtally"
    # With its first letter in brackets, a pattern does not find the script that holds it.
    looks = [
        f'grep -qrsa "[{text[0]}]{text[1:]}" {places} && echo "{name}"'
        for name, text in wanted.items()
    ]
    looks += ["find /var/lib/runtally -name mine", "find /run -name token"]
    nodes = [
        {"id": "look", "bash": "\n".join(["set +e", *looks])},
        {"id": "stay", "bash": "until [ -e /tmp/go ]; do sleep 0.2; done", "timeout": 600_000},
    ]
    run = site.start(nodes, container={"image": TOOLCHAIN})

    ask = ("accounting", "GetRunUsage", {"run_id": run["run_id"]}, site.tokens["red"])
    patiently(lambda: site.grpcurl(*ask).returncode == 0, "its first event")
    found = patiently(lambda: site.outputs(run).get("look"), "the search")

    assert found.splitlines() == ["own key", "own team's state"]
    (secret,) = listed("secrets", f"runtally/run={run['run_id']}")
    token = b64decode(secret["data"]["token"]).decode()
    request = {"run_id": earlier["blue"]["run_id"]}
    for service, method in (("executor", "GetRun"), ("accounting", "GetResumeSnapshot")):
        assert "Unauthenticated" in site.grpcurl(service, method, request, token).stderr
        assert "NotFound" in site.grpcurl(service, method, request, site.tokens["red"]).stderr
    (pod,) = listed("pods", f"runtally/run={run['run_id']}")
    assert pod["spec"]["containers"][0]["image"] == TOOLCHAIN
    # Nor does its token open a second connection to the port for pods.
    again = ["exec", name_of(pod), "--", "env", f"RUNTALLY_TOKEN={token}", "runtally"]
    with pytest.raises(AssertionError, match="no run waits for a pod with this token"):
        kubectl(*again, *pod["spec"]["containers"][0]["args"])
    kubectl("exec", name_of(pod), "--", "touch", "/tmp/go")
    assert site.settled(run)["status"] == COMPLETED


def test_a_paused_run_holds_no_pod_and_keeps_its_files(site):
    nodes = [
        {"id": "write", "bash": "echo kept > file"},
        {"id": "gate", "approval": {"message": "Go on?"}},
        {"id": "read", "bash": "cat file"},
    ]
    run = site.start(nodes, wait=True)
    assert run["status"] == "RUN_STATUS_PAUSED"
    await_nothing_left()

    site.call("executor", "DecideApproval", run_id=run["run_id"], decision="approve", wait=True)

    assert site.outputs(run)["read"] == "kept"


@pytest.mark.parametrize(
    ("container", "reason"),
    [
        ({"resources": {"requests": {"cpu": "1000"}}}, "Insufficient cpu"),
        ({"resources": {"limits": {"memory": "17Gi"}}}, "maximum memory usage"),
        ({"image": f"{TOOLCHAIN}-missing"}, "ImagePull"),
    ],
)
def test_a_watcher_learns_why_a_pod_does_not_start(site, container, reason):
    run = site.start([{"id": "a", "bash": "true"}], container=container)
    with site.watch(run) as watcher:
        assert any(reason in line for line in watcher.stdout)
        site.call("executor", "CancelRun", run_id=run["run_id"], abandon=True)
    await_nothing_left()


def test_agent_runs_outlast_deleted_pods_and_rollouts(site, models):
    """Each run has a response in flight at every interruption."""
    responses, runs, interruptions = 5, {}, Counter()
    models.holds = True
    for number in range(AGENT_RUNS):
        tag = f"job{number}"
        job = agent("job", AGENTS[number % 2], tag=tag, tools=responses - 1, run="echo x >> edits")
        nodes = [job | {"on_uncertain": "rerun"}, {"id": "edits", "bash": "wc -l < edits"}]
        runs[tag] = site.start(nodes, TEAMS[number // 2 % 2])

    def await_replacing(pods):
        """Gives the pods in which the runs have gone on."""
        interruptions.update(pod["metadata"]["labels"]["runtally/run"] for pod in pods)
        patiently(lambda: not set(map(name_of, pods)) & set(pods_of("run")), "old pods to go")
        patiently(lambda: models.in_flight() == set(runs), "a response in flight in every run")
        return listed("pods", "runtally/run")

    pods = await_replacing([])

    # One pod may finish its response. The other is killed in the middle of it.
    kubectl("delete", "pod", name_of(pods[0]), "--wait=false")
    kubectl("delete", "pod", name_of(pods[1]), "--now")
    models.round += 1
    pods = await_replacing(pods[:2])

    # The executor with fewer runs is killed.
    executors = listed("pods", "app.kubernetes.io/name=runtally-executor")
    its_pods = {name_of(executor): attached_to(executor, pods) for executor in executors}
    killed = min(filter(its_pods.get, its_pods), key=lambda name: len(its_pods[name]))
    kubectl("delete", "pod", killed, "--now")
    pods = await_replacing(its_pods[killed])

    await_rollouts()
    old = pods_of("executor")
    kubectl("rollout", "restart", *(f"deployment/runtally-{service}" for service in SERVICES))
    await_rollouts()
    patiently(lambda: all(map(has_begun_to_stop, old)), "the old executors' SIGTERM")
    models.round += 1
    await_replacing(pods)
    models.holds = False

    added, exact = 0, 0
    for tag, run in runs.items():
        run, bill = site.settled(run), models.bill(tag)
        assert run["status"] == COMPLETED, run
        assert site.outputs(run, "operator")["edits"] == str(responses - 1)
        extra, usage = len(bill["requests"]) - responses, run["metadata"]["usage"]
        assert extra <= interruptions[run["run_id"]]
        billed = bill["billed"]["input"], bill["billed"]["output"]
        assert tokens_of(usage) == billed or not usage["complete"]
        assert all(map(operator.le, tokens_of(usage), billed))
        added, exact = added + extra, exact + usage["complete"]
    print(f"\n{interruptions.total()} pods lost, {added} responses added, {exact} totals exact")
    assert exact
    await_nothing_left()


def attached_to(executor, pods):
    option = f"--executor={executor['status']['podIP']}:50053"
    return [pod for pod in pods if option in pod["spec"]["containers"][0]["args"]]


def has_begun_to_stop(executor):
    command = ["kubectl", "logs", "--namespace=runtally", executor]
    done = subprocess.run(command, capture_output=True)
    return b'"draining"' in done.stdout or b"NotFound" in done.stderr
