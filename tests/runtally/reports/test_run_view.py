import pytest

from runtally.reports.run_view import node_views
from runtally_api.accounting.v1.usage_pb2 import NodeRecord, Totals
from runtally_api.executor.v1.executor_pb2 import GraphNode, Run
from tests.support.ledger import figures


def node(status, kind="prompt", gate=None, state=None, reason=None, invocation=2, **record):
    run = Run(run_id="r", status=f"RUN_STATUS_{status}", invocation=2, gate=gate)
    record |= {"state": state and f"NODE_STATE_{state}", "invocation": invocation}
    record |= {"stop_reason": reason and f"STOP_REASON_{reason}"}
    records = [NodeRecord(node_id="a", output="text", **record)] if state else []
    return node_views(run, [GraphNode(node_id="a", kind=kind)], records, {}, 0)["a"]


@pytest.mark.parametrize(
    ("view", "state"),
    [
        (node("RUNNING"), "pending"),
        (node("RUNNING", state="STARTED"), "running"),
        (node("RUNNING", state="STARTED", invocation=1), "uncertain"),
        (node("RUNNING", "approval", state="STARTED", invocation=1), "pending"),
        (node("RUNNING", "loop", state="COMPLETED", iteration="1"), "running"),
        (node("PAUSED", state="STARTED"), "uncertain"),
        (node("PAUSED", "approval", state="STARTED"), "paused"),
        (node("PAUSED", "loop_group", {"node_id": "a.ask"}, "STARTED"), "paused"),
        (node("PAUSED", "workflow", {"run_id": "child", "node_id": "ask"}, "STARTED"), "paused"),
        (node("PAUSED", state="STOPPED", reason="SHUTDOWN"), "uncertain"),
        (node("PAUSED", state="STOPPED", reason="SHUTDOWN", not_sent=True), "pending"),
        (node("FAILED", state="STOPPED", reason="TIMEOUT"), "failed"),
        (node("FAILED", state="STOPPED", reason="SUPERSEDED"), "superseded"),
        (node("FAILED", state="SKIPPED"), "skipped"),
        (node("PAUSED", state="SKIPPED"), "skipped"),
        (node("PAUSED", state="SKIPPED", invocation=1), "pending"),
        (node("PAUSED", "workflow", {"node_id": "other"}, "STARTED"), "paused"),
        (node("PAUSED", "workflow", state="STARTED"), "uncertain"),
        (node("CANCELLED", "loop_group", state="STARTED"), "cancelled"),
        (node("CANCELLED", state="STARTED"), "uncertain"),
        (node("CANCELLED", "cancel", state="STARTED"), "cancelled"),
        (node("COMPLETED", state="COMPLETED"), "completed"),
    ],
)
def test_states(view, state):
    assert (view.state, view.output) == (state, "text" if state == "completed" else "")


def test_only_a_completion_in_an_earlier_invocation_is_restored():
    assert node("COMPLETED", state="COMPLETED", invocation=1).restored
    assert not node("COMPLETED", state="COMPLETED").restored
    assert not node("FAILED", state="FAILED", invocation=1).restored


def test_bodies_and_helpers_count_under_their_top_level_node():
    def spent(count, cost, complete=True):
        flags = {"complete": complete, "cost_complete": complete}
        return Totals(input_tokens=count, output_tokens=1, cost_usd=cost, **flags)

    by_node = {"g.x.y": spent(1, "0.1"), "g:until": spent(2, "0.2", False), "g2": spent(4, "4")}
    graph = [GraphNode(node_id=name) for name in ("g", "g2", "idle")]
    usage = {n: figures(view.usage) for n, view in node_views(Run(), graph, [], by_node, 0).items()}
    assert usage == {"g": ">=3/2 >=$0.3", "g2": "4/1 $4", "idle": "0/0 $0"}
    assert figures(node_views(Run(), graph, [], by_node, 3)["idle"].usage) == "? $?"
