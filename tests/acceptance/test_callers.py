"""Named callers on the two real services. The list of RPCs comes from their descriptors."""

import json
import re
import time
import urllib.request
from itertools import product
from pathlib import Path

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from accounting_service.ledger.questions import KEYS
from runtally.client import Client
from runtally.recorder import Recorder
from runtally.reports.gather import pages
from runtally_api.accounting.v1 import accounting_pb2
from runtally_api.executor.v1 import executor_pb2
from service_kit.errors import ResourceExhausted
from service_kit.watched_file import RECHECK_SECONDS
from tests.support.telemetry import JSON, claude_request, encode, logs
from tests.support.waiting import free_port, wait_until
from tests.tools import model_server

SERVICES = {
    "executor": executor_pb2.DESCRIPTOR.services_by_name["ExecutorService"],
    "accounting": accounting_pb2.DESCRIPTOR.services_by_name["AccountingService"],
    "logs": logs_service_pb2.DESCRIPTOR.services_by_name["LogsService"],
    "traces": trace_service_pb2.DESCRIPTOR.services_by_name["TraceService"],
    "metrics": metrics_service_pb2.DESCRIPTOR.services_by_name["MetricsService"],
}
TOKENS = {
    "spend": "spend user=fay team=finance",
    "read": "read",
    "own": "run user=ann team=red",
    "foreign": "run user=bob team=blue",
    "write": "write",
    "operate": "operate user=root team=platform",
}
# It is the message, an output, an error, an artifact and in the transcripts of the team red's run.
SECRET = "the-plan-of-red"
USAGE = (
    """echo '{"model": "m", "input_tokens": 100, "output_tokens": 10}' >> $RUNTALLY_USAGE_FILE"""
)
FAILING = f"""
    nodes:
      - {{id: a, bash: "echo $ARGUMENTS | tee $ARTIFACTS_DIR/plan"}}
      - id: b
        depends_on: [a]
        bash: |
          {USAGE}
          echo $ARGUMENTS >&2; exit 1
"""


def table(run_id):
    """For each RPC: who may call it, a request about red's run, and what those callers get.

    The columns are those of TOKENS. `Y` may call, `.` is refused, and `0` finds nothing of red's.
    What they get is a status, or a text that the answer holds.
    """
    run = {"run_id": run_id}
    event = run | {"invocation": 1, "sequence": 1, "invocation_started": {}}
    budget = {"label_key": "team", "label_value": "red", "period": "day"}
    # The run has failed, so these refusals come from a handler that has found it.
    invalid, wrong_state = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION
    executor = {
        "StartRun": ("..YY.Y", {}, invalid),
        "ResumeRun": ("..Y0.Y", run | {"model": "m"}, invalid),
        "ForkRun": ("..Y0.Y", run, invalid),
        "CancelRun": ("..Y0.Y", run, wrong_state),
        "DecideApproval": ("..Y0.Y", run, wrong_state),
        "SignalRun": ("..Y0.Y", run | {"event": "e"}, wrong_state),
        "WakeRuns": ("..Y0.Y", run, ""),
        "CleanWorkspaces": ("..Y0.Y", run, wrong_state),
        "PruneRuns": (".....Y", {"older_than_days": 1}, ""),
        "GetRun": (".YY0YY", {"run_id": run_id[:8]}, SECRET),
        "ListRuns": (".YY0YY", {"labels": {"team": "red"}}, SECRET),
        "ListActions": (".YY0YY", {}, run_id),
        "WatchRun": (".YY0YY", run, SECRET),
        "WatchChanges": (".YYYYY", {}, ""),
        "ReadLogs": (".YY0YY", run, SECRET),
        "ReadChanges": (".YY0YY", run, wrong_state),
        "ReadArtifacts": (".YY0YY", run, "plan"),
    }
    accounting = {
        "RecordEvents": ("..YYYY", {"events": [event]}, "run"),
        "FindLostEvents": ("....YY", {}, ""),
        "CheckBudget": ("....YY", run, ""),
        "BatchCheckBudget": ("....YY", {"requests": [run]}, ""),
        "PruneOutputs": ("....YY", {}, ""),
        "GetResumeSnapshot": (".YY0YY", run, SECRET),
        "ReadOutput": (".YY0YY", run | {"node_id": "a"}, SECRET),
        "ListEvents": (".YY0YY", run, SECRET),
        "GetRunUsage": ("YYY0YY", run, ""),
        "BatchGetRunUsage": ("YYY0YY", {"requests": [run]}, ""),
        "GetRunBreakdown": ("YYY0YY", run, ""),
        "ListCalls": ("YYY0YY", run, run_id),
        "ListRecordedRuns": ("YYY0YY", {}, run_id),
        "GetSpend": ("YYY0YY", {"by": "run"}, run_id),
        "ListBudgets": ("YYY0YY", {}, "ann"),
        "ListLimits": ("YYY0YY", {}, "ann"),
        "ListRepricings": ("YY..YY", {}, ""),
        "ListVoidings": ("YY..YY", {}, ""),
        "ListActions": ("YY..YY", {}, "root"),
        "SetBudget": (".....Y", {"budget": budget | {"limit": {"max_tokens": 1}}}, ""),
        "DeleteBudget": (".....Y", budget, ""),
        "Reprice": (".....Y", {"dry_run": True}, ""),
        "VoidRun": (".....Y", run, invalid),
        "VerifyLedger": (".....Y", {}, ""),
        "RebuildLedger": (".....Y", {}, ""),
    }
    telemetry = {name: {"Export": ("..YYYY", {}, "")} for name in ("logs", "traces", "metrics")}
    return {"executor": executor, "accounting": accounting, **telemetry}


def call(address, method, fields, token):
    """The status and the first answer. Every kind of RPC is a stream on the wire."""
    request = GetMessageClass(method.input_type)(**fields).SerializeToString()
    metadata = [("authorization", f"Bearer {token}-token")] if token else []
    with grpc.insecure_channel(address) as channel:
        rpc = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        try:
            answer = next(rpc(iter([request]), metadata=metadata, timeout=60))
        except grpc.RpcError as error:
            return error.code(), error.details()
    return grpc.StatusCode.OK, str(GetMessageClass(method.output_type).FromString(answer))


def token(name):
    return {"RUNTALLY_TOKEN": f"{name}-token"}


@pytest.fixture
def servers(cli):
    grants = TOKENS | {"shared": "run team=red"}
    tokens = cli.write("tokens", "".join(f"{name}-token {rest}\n" for name, rest in grants.items()))
    options, otlp = ["--accepted-tokens-file", tokens], f"127.0.0.1:{free_port()}"
    accounting = cli.server("accounting", *options, "--otlp-listen", otlp).start(wait=False)
    executor = cli.server("executor", *options, "--accounting", accounting.address)
    executor.start(env=token("write"))
    accounting.wait_until_listening().otlp = otlp
    cli.env |= {"RUNTALLY_EXECUTOR": executor.address, "RUNTALLY_ACCOUNTING": accounting.address}
    return {"executor": executor, "accounting": accounting}


def client(servers, name):
    addresses = {service: server.address for service, server in servers.items()}
    return Client(**addresses, token=f"{name}-token", user="somebody-else", on_warning=print)


def record_nightly(servers, name, input_tokens):
    where = {"accounting": servers["accounting"].address, "token": f"{name}-token"}
    with Recorder(run_id="nightly", labels={"user": "bob"}, **where) as recorder:
        recorder.record({"input_tokens": input_tokens, "output_tokens": 0}, model="m")


def test_every_rpc_with_every_role_and_a_foreign_team(cli, servers):
    cli.workflow("failing", FAILING)
    with client(servers, "own") as ann:
        run_id = ann.start("failing", SECRET, project=cli.project, empty=True, wait=True).run_id
    cli("budget", "set", "user=*", "--per=day", "--max-tokens=500", env=token("operate"))
    methods, accounting = SERVICES["accounting"].methods_by_name, servers["accounting"].address
    observed = {"session_id": "s", "source": "codex", "limits": [{"name": "primary"}]}
    limit = {"time": {"seconds": 10**9}, "session_observed": observed}
    call(accounting, methods["RecordEvents"], {"events": [limit]}, "own")

    for service, rows in table(run_id).items():
        assert set(rows) == set(SERVICES[service].methods_by_name), "give each RPC a row"
        address = servers["executor"].address if service == "executor" else accounting
        for name, (cells, request, wanted) in rows.items():
            ask = (address, SERVICES[service].methods_by_name[name], request)
            for unknown in ("", "wrong"):
                assert call(*ask, unknown)[0] == grpc.StatusCode.UNAUTHENTICATED, name
            for caller, cell in zip(TOKENS, cells, strict=True):
                status, answer = call(*ask, caller)
                seen = (name, caller, status, answer)
                if cell == ".":
                    assert status == grpc.StatusCode.PERMISSION_DENIED, seen
                elif cell == "0" and (run_id[:8] in str(request) or status != grpc.StatusCode.OK):
                    assert status == grpc.StatusCode.NOT_FOUND, seen
                elif cell == "0":
                    assert wanted not in answer, seen
                elif isinstance(wanted, str):
                    assert status == grpc.StatusCode.OK and wanted in answer, seen
                else:
                    assert status == wanted, seen
                assert caller not in ("spend", "foreign") or SECRET not in answer, seen

    orphan = {"run_id": "orphan", "invocation": 1, "sequence": 1}
    orphan["invocation_started"] = {"parent_run_id": "unsent"}
    call(accounting, methods["RecordEvents"], {"events": [orphan]}, "write")
    statuses = [
        call(accounting, methods["GetRunUsage"], {"run_id": "unsent"}, name)[0]
        for name in ("read", "own")
    ]
    assert statuses == [grpc.StatusCode.OK, grpc.StatusCode.NOT_FOUND], "it has no team"

    # Each key has its own way through the tables.
    for key, with_sub_runs in product((*KEYS, "label:team"), (False, True)):
        request = {"group_by": [key], "include_sub_runs": with_sub_runs}
        seen = {name: call(accounting, methods["GetSpend"], request, name)[1] for name in TOKENS}
        assert seen["own"] == seen["read"] and "rows" in seen["own"], request
        assert "rows" not in seen["foreign"] and "input_tokens: 100" not in seen["foreign"], request

    for name in ("ListCalls", "ListRecordedRuns"):
        request = table(run_id)["accounting"][name][1]
        assert SECRET in call(accounting, methods[name], request, "read")[1]
    listed = cli("runs", "--json", env=token("spend"))
    assert [run["run_id"] for run in listed.json] == [run_id] and SECRET not in listed.stdout


def test_a_token_names_all_that_its_caller_does_and_spends(cli, servers):
    cli.write(".runtally/config.yaml", "labels: {team: blue, area: docs}")
    cli.workflow("child", f"nodes:\n- id: spend\n  bash: |\n    {USAGE}")
    cli.workflow(
        "gated",
        """
        nodes:
          - {id: sub, workflow: child}
          - {id: gate, approval: {message: "Ship it?"}, depends_on: [sub]}
        """,
    )
    cli("budget", "set", "user=*", "--per=day", "--max-tokens=200", env=token("operate"))
    with (
        client(servers, "own") as ann,
        client(servers, "foreign") as bob,
        client(servers, "operate") as root,
    ):
        how = {"project": cli.project, "empty": True, "wait": True, "labels": {"user": "bob"}}
        anns, bobs = (each.start("gated", idempotency_key="k", **how) for each in (ann, bob))
        names = {"user": "ann", "team": "red", "area": "docs"}
        assert (anns.owner, anns.team, anns.labels) == ("ann", "red", names)
        assert bobs.run_id != anns.run_id and bobs.team == "blue"
        (child,) = ann.list(parent_run_id=anns.run_id)
        assert (child.team, child.labels) == ("red", names)
        assert ann.decide(anns.run_id, "approve", wait=True).answers[0].by == "ann"
        fork = root.fork(anns.run_id, "gate", wait=True)
        assert (fork.team, fork.labels) == ("red", names | {"user": "root"})
        ann.cancel(fork.run_id, wait=True)

        # What she records or sends is hers too, and an id that blue has taken loses nothing.
        record_nightly(servers, "foreign", 1)
        with pytest.warns(UserWarning, match="belongs to another user or team"):
            record_nightly(servers, "own", 50)
        today = claude_request(**{"user.email": "bob"}) | {"timeUnixNano": str(time.time_ns())}
        body = encode("logs", logs(today), JSON)
        headers = {"content-type": JSON, "authorization": "Bearer own-token"}
        sent = urllib.request.Request(f"http://{servers['accounting'].otlp}/v1/logs", body, headers)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sent).close()
        spend = {
            tuple(row.keys): row.usage.input_tokens for row in root.spend("label:team", "user").rows
        }
        assert spend == {("red", "ann"): 250, ("blue", "bob"): 101}

        refused = ann.start("child", **how)
        assert "budget of label user=ann (from user=*) is used up" in refused.error
        assert not bob.start("child", **how).error
        assert "budget" in ann.resume(refused.run_id, max_tokens=999, wait=True).error
        cli("ledger", "void", anns.run_id, "--reason=a test", env=token("operate"))
        assert [(each.kind, each.user) for each in ann.actions(fork.run_id)] == [
            ("cancel", "ann"),
            ("fork", "root"),
        ]
        assert {each.user for each in bob.actions()} == {"bob"}
        request = executor_pb2.ListActionsRequest(user="ann", page_size=1)
        listed = root.call(lambda each: pages(each.executor.ListActions, request))
        kinds = [action.kind for page in listed for action in page.actions]
        assert kinds == ["resume", "start", "cancel", "answer", "start"]

    actions = cli.json("actions", env=token("read"))
    assert [f"{each['user']} {each['kind']} {each['detail']}" for each in actions[::-1]] == [
        "root set_budget user=* per day: max_tokens=200",
        "ann start gated",
        "bob start gated",
        "ann answer gate: approve",
        "root fork gated",
        "ann cancel None",
        "ann start child",
        "bob start child",
        "ann resume max_tokens=999",
        "root void a test",
    ]
    budgets = cli("budget", "list", env=token("spend")).stdout
    assert re.search(r"user=\* .* 200 tokens each\s+user=ann \(from user=\*\) ", budgets), budgets
    log = [json.loads(line) for line in servers["executor"].process.stderr.splitlines()]
    lines = [
        (each["event"], each["user"])
        for each in log
        if each.get("run") == anns.run_id and "user" in each
    ]
    assert lines == [("run_started", "ann"), ("gate_answered", "ann")]


def test_a_teams_shared_token_has_a_users_budget_of_its_own(cli, servers):
    cli.workflow("one", f"nodes:\n- id: spend\n  bash: |\n    {USAGE}")
    cli("budget", "set", "user=*", "--per=day", "--max-tokens=100", env=token("operate"))
    how = {"project": cli.project, "empty": True, "wait": True}
    with client(servers, "shared") as shared, client(servers, "foreign") as bob:
        first = shared.start("one", labels={"user": "bob"}, **how)
        assert (first.owner, first.labels) == ("somebody-else", {"user": "red", "team": "red"})
        assert "user=red (from user=*) is used up" in shared.start("one", **how).error
        assert not bob.start("one", **how).error


def test_state_and_kept_sessions_are_shared_within_a_team_only(cli, servers, monkeypatch):
    bodies, find_script = [], model_server.find_script
    monkeypatch.setattr(
        model_server, "find_script", lambda body: bodies.append(body) or find_script(body)
    )
    cli.workflow(
        "chat",
        """
        nodes:
          - {id: state, bash: "echo $STATE_DIR"}
          - {id: a, prompt: "[[model tag=a]]", persist_session: true}
        """,
    )
    states, same_place = [], executor_pb2.Workspace(directory=str(cli.project))
    for name in ("own", "foreign", "shared"):
        with client(servers, name) as each:
            run = each.start("chat", project=cli.project, workspace=same_place, wait=True)
            states.append(each.output(run.run_id, "state"))
    assert states[0] == states[2] != states[1]
    prompts_sent = [json.dumps(body).count("[[model tag=a]]") for body in bodies]
    assert prompts_sent == [1, 1, 2]


def test_an_executor_with_a_named_token_keeps_its_events_until_that_is_put_right(cli, servers):
    executor, own = servers["executor"], cli.write("own", "write-token")
    executor.stop()
    executor.start(env={"RUNTALLY_TOKEN": "", "RUNTALLY_TOKEN_FILE": str(own)})
    wait = f"until [ -e {cli.project}/go ]; do sleep 0.05; done"
    cli.workflow("one", f"nodes:\n- id: spend\n  bash: |\n    {wait}\n    {USAGE}")
    with client(servers, "own") as ann:
        run_id = ann.start("one", project=cli.project, empty=True).run_id
        wait_until(lambda: ann.spend("run").rows)
        # The token changes in the middle of the run, and the executor's next stream has it.
        cli.write("own", "operate-token")
        time.sleep(RECHECK_SECONDS)
        servers["accounting"].stop()
        servers["accounting"].start()
        cli.write("go", "")
        executor.process.wait_for("must have no user= or team=")
        cli.write("own", "write-token")
        assert ann.wait(run_id).metadata.usage.input_tokens == 100
        assert [row.key for row in ann.spend("user").rows] == ["ann"]


def test_teams_take_turns_in_the_queue_and_each_has_its_own_limit(cli, servers):
    servers["executor"].stop()
    servers["executor"].start("--max-runs=1", "--max-queued=3", env=token("write"))
    script = f"cd {cli.project}; until [ -e go ]; do sleep 0.05; done; echo $ARGUMENTS >> order"
    cli.workflow("one", f"nodes: [{{id: a, bash: '{script}'}}]")
    cli.workflow(
        "quick", "nodes: [{id: a, bash: 'touch f $ARTIFACTS_DIR/f'}, {id: b, bash: 'true'}]"
    )
    cli.make_repository()
    how, in_git = {"project": cli.project, "empty": True}, {"directory": str(cli.project)}
    with client(servers, "own") as ann, client(servers, "foreign") as bob:
        done = [
            ann.start("quick", project=cli.project, workspace=place, wait=True)
            for place in (executor_pb2.Workspace(), executor_pb2.Workspace(**in_git))
        ]
        reds = [ann.start("one", "red", **how) for _ in range(4)]
        with pytest.raises(ResourceExhausted, match="3 runs of team red are queued"):
            ann.start("one", "red", **how)
        for run in done:
            with pytest.raises(ResourceExhausted):
                ann.fork(run.run_id, "a")
        # The refused forks have left no branch or folder.
        assert len(list(cli.project.glob(".git/refs/heads/*/*"))) == 1
        data_dir = Path(done[0].directory).parent.parent
        left = {
            folder.name for name in ("workspaces", "runs") for folder in data_dir.glob(f"{name}/*")
        }
        assert left - {run.run_id for run in reds} == {run.run_id for run in done}
        for _ in range(2):
            bob.start("one", "blue", **how)
        cli.write("go", "")
        ann.wait(reds[-1].run_id)
    order = (cli.project / "order").read_text().split()
    assert order == ["red", "red", "blue", "red", "blue", "red"]
