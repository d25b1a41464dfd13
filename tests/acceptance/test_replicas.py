"""Several executors and accounting replicas on one PostgreSQL database."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
import psutil
import pytest

from executor_service.delivery.shipper import MAX_BACKLOG_BYTES
from runtally_api.executor.v1 import executor_pb2 as api
from tests.chaos.checks import no_former_holder_writes_an_outcome, no_stored_event_is_lost
from tests.chaos.cluster import chain, open_cluster, source
from tests.chaos.evidence import gather
from tests.chaos.scenes import figures_of, held, paid, release, result, starts, wait_for_node
from tests.chaos.workload import function, model_call, script
from tests.support.runs import bash, once, tally
from tests.support.waiting import wait_until

# An executor closes a stream that has been idle for somewhat less than this.
IDLE_STREAM_SECONDS = 2.5
SHORT_LEASE = ("--lease-seconds", 3)
CHECKS = (no_stored_event_is_lost, no_former_holder_writes_an_outcome)


@pytest.fixture(scope="module")
def shared(postgres, tmp_path_factory, forks):
    """Four replicas that migrated an empty database together. Each executor has one slot."""
    folder, options = tmp_path_factory.mktemp("replicas"), ("--max-runs", 1, "--max-queued", 3)
    with open_cluster(
        folder, postgres.create_database(), *options, accountants=2, forks=forks
    ) as cluster:
        yield cluster


def at_once(*calls):
    """Each call's answer, or its status code."""

    def attempt(call):
        try:
            return call()
        except grpc.RpcError as error:
            return error.code()

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(attempt, calls))


def assert_nothing_is_lost_or_overwritten(cluster):
    cluster.wait_for_outbox()
    assert [text for run in gather(cluster) for check in CHECKS for text in check(run)] == []


def test_replicas_that_start_together_all_become_ready(shared):
    wait_until(lambda: all(replica.is_ready() for replica in shared.replicas))
    for service in ("accounting", "executor"):
        assert shared.sql(f"SELECT count(*) FROM {service}_schema_version") == [(1,)]


def test_any_executor_watches_and_cancels_any_run(shared):
    first, second = shared.executors
    run = first.submit(source("w", held("watched", 1000, 250)))
    updates = second.watch(run)
    assert any(update.usage.input_tokens == 1000 for update in updates)
    cancelled = second.stub.CancelRun(api.CancelRunRequest(run_id=run.run_id, wait=True)).run
    assert result(cancelled) == ("cancelled", 1000, 250, False)
    assert list(updates)[-1].run == cancelled


def test_of_simultaneous_resumes_on_two_executors_one_proceeds(shared):
    first, second = shared.executors
    flaky = held("third", 20, 2)
    flaky["bash"] = f"{once('x', 'exit 1')}; {once('y', 'exit 1')}\n{flaky['bash']}"
    run = first.submit(source("w", *chain(paid("first", 40, 4), paid("second", 40, 4), flaky)))
    assert result(first.settled(run)) == ("failed", 80, 8, True)
    assert result(first.settled(second.resume(run))) == ("failed", 80, 8, True)

    answers = at_once(*[lambda each=each: each.resume(run) for each in shared.executors * 3])
    assert answers.count(grpc.StatusCode.FAILED_PRECONDITION) == 5
    release(shared, "third")
    assert result(second.settled(run)) == ("completed", 100, 10, True)
    assert starts(shared, "first", "second", "third") == [1, 1, 1]


def test_a_new_input_after_a_failure_is_a_new_run(shared):
    first, second = shared.executors
    check = bash("check", '[ "$ARGUMENTS" = Y ]')
    workflow = source("w", *chain(paid("input", 40, 4), check))
    assert result(first.settled(first.submit(workflow, message="X"))) == ("failed", 40, 4, True)
    assert result(first.settled(second.submit(workflow, message="Y"))) == ("completed", 40, 4, True)
    assert starts(shared, "input") == [2]


def test_one_idempotency_key_starts_one_run_over_all_executors(shared):
    workflow = source("w", paid("keyed", 40, 4))

    def start(executor, message=""):
        return lambda: executor.submit(workflow, message=message, idempotency_key="k", wait=True)

    runs = at_once(*map(start, shared.executors * 4))
    assert len({run.run_id for run in runs}) == 1
    assert {result(run) for run in runs} == {("completed", 40, 4, True)}
    assert starts(shared, "keyed") == [1]
    assert at_once(start(shared.executors[1], "other")) == [grpc.StatusCode.ALREADY_EXISTS]


def test_the_queue_is_bounded_and_first_come_first_served(shared):
    first, second = shared.executors
    busy = []
    for executor, name in ((first, "busy1"), (second, "busy2")):
        busy.append(executor.submit(source("w", held(name, 1, 1))))
        wait_for_node(shared, name)
    workflow = source("w", bash("a", 'echo "$ARGUMENTS" >> "$HOME/order"'))
    queued = [
        executor.submit(workflow, message=str(number), idempotency_key=f"queued {number}")
        for number, executor in enumerate([second, first, second])
    ]
    assert {run.status for run in queued} == {api.RUN_STATUS_PENDING}

    for executor in shared.executors:
        with pytest.raises(grpc.RpcError) as refusal:
            executor.submit(workflow)
        assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "3 runs are queued" in refusal.value.details()
    again = first.submit(workflow, message="0", idempotency_key="queued 0")
    assert again.run_id == queued[0].run_id

    release(shared, "busy1")
    assert {result(second.settled(run))[0] for run in queued} == {"completed"}
    assert Path(shared.cli.env["HOME"], "order").read_text().split() == ["0", "1", "2"]
    release(shared, "busy2")
    assert {result(first.settled(run))[0] for run in busy} == {"completed"}


def test_starts_that_arrive_together_fill_the_queue_exactly(shared):
    executor, names = shared.executors[0], ("full1", "full2")
    started = []
    for each, name in zip(shared.executors, names, strict=True):
        started.append(each.submit(source("w", held(name, 1, 1))))
        wait_for_node(shared, name)

    answers = at_once(*[partial(executor.submit, source("w", bash("a", "true")))] * 10)

    assert answers.count(grpc.StatusCode.RESOURCE_EXHAUSTED) == 7
    assert shared.sql("SELECT count(*) FROM executor_runs WHERE status = 'pending'") == [(3,)]
    for name in names:
        release(shared, name)
    started += [each for each in answers if isinstance(each, api.Run)]
    assert [result(executor.settled(run))[0] for run in started] == ["completed"] * 5


def test_a_parent_that_waits_for_its_children_holds_no_slot(shared):
    leaf = source("leaf", paid("leaf", 10, 1), mutates_checkout=False)
    middle = source("middle", {"id": "sub", "workflow": "leaf"}, mutates_checkout=False)
    fan = {"id": "fan", "workflow": "middle", "fan_out": {"items": "$list.output", "as": "item"}}
    nodes = chain(bash("list", "echo '[1, 2, 3]'"), fan, paid("after", 5, 1))
    runs = [each.submit(source("w", *nodes, uses=[middle, leaf])) for each in shared.executors]
    assert {result(shared.executors[0].settled(run)) for run in runs} == {
        ("completed", 35, 4, True)
    }


def test_streams_spread_over_the_accounting_replicas(shared):
    """Each run opens a stream and then asks for its totals, so the two must not share turns."""

    def events_stored():
        return [replica.metric("runtally_events_total") for replica in shared.accountants]

    def each_has_more_after_another_run():
        time.sleep(IDLE_STREAM_SECONDS)
        shared.executors[0].submit(source("w", paid("spread", 1, 1)), wait=True)
        return all(now > then for now, then in zip(events_stored(), before, strict=True))

    shared.wait_for_outbox()
    before = events_stored()
    wait_until(each_has_more_after_another_run)


def test_a_full_outbox_holds_nodes_back_and_drops_nothing(cluster_with):
    cluster = cluster_with(executors=1)
    (executor,), (accounting,) = cluster.executors, cluster.accountants
    size = 4 * 1024 * 1024
    fitting = MAX_BACKLOG_BYTES // size
    large = f"head -c {size} /dev/zero | tr '\\0' x"
    nodes = [paid(f"n{number}", 10, 1) for number in range(fitting + 4)]
    for node in nodes:
        node["bash"] += f"\n{tally('large')}; {large}"
    accounting.front.sever()
    run = executor.submit(source("w", *chain(*nodes)))

    stored = "SELECT sum(length(events)) > %s FROM executor_outbox"
    wait_until(lambda: cluster.sql(stored, MAX_BACKLOG_BYTES) == [(True,)])
    time.sleep(1)  # Long enough for the rest, if nothing held them back.
    assert starts(cluster, "large")[0] <= fitting + 1
    assert executor.metric("runtally_outbox_events") > 0

    accounting.front.mend()
    assert result(executor.settled(run)) == ("completed", 10 * len(nodes), len(nodes), True)
    cluster.wait_for_outbox()


def test_a_call_that_outlasts_the_lease_is_left_alone_by_a_new_executor(cluster_with):
    cluster = cluster_with(*SHORT_LEASE, started=1)
    first, second = cluster.executors
    nodes = chain(paid("a", 40, 4), held("b", 40, 4), paid("c", 20, 2))
    run = first.submit(source("w", *nodes))
    wait_for_node(cluster, "b")
    ((first_expiry,),) = cluster.sql("SELECT max(expires_at) FROM executor_leases")
    second.start()
    wait_until(lambda: time.time() > first_expiry + 1)
    release(cluster, "b")
    done = second.settled(run)
    assert (result(done), done.invocation) == (("completed", 100, 10, True), 1)
    assert starts(cluster, "a", "b", "c") == [1, 1, 1]


def test_one_of_two_survivors_continues_a_clone_in_its_only_slot(cluster_with):
    cluster = cluster_with(*SHORT_LEASE, "--max-runs", 1, executors=3, started=1)
    doomed, *survivors = cluster.executors
    cli = cluster.cli
    cli.write("version", "tagged")
    cli.make_repository()
    cli.git("tag", "v1")
    cli.write("version", "later")
    cli.git("commit", "--all", "--message=Later")
    last = paid("c", 60, 6)
    last["bash"] += "\ngrep -qx tagged version && grep -qx kept draft"
    nodes = chain(bash("a", tally("a"), "echo kept > draft"), held("b", 40, 4), last)
    workspace = api.Workspace(git_url=cli.project.as_uri(), git_ref="v1")
    run = doomed.submit(source("w", *nodes, on_uncertain="rerun"), workspace=workspace)
    wait_for_node(cluster, "b")
    doomed.kill()
    for survivor in [each.start(wait=False) for each in survivors]:
        survivor.wait_until_listening()

    wait_for_node(cluster, "b", 2)
    release(cluster, "b")
    done = survivors[0].settled(run)
    assert (result(done), done.invocation) == (("completed", 140, 14, False), 2)
    assert figures_of(done.metadata.completed_usage) == (100, 10, True)
    assert starts(cluster, "a", "b", "c") == [1, 2, 1]
    assert sum(each.metric("runtally_takeovers_total") for each in survivors) == 1
    assert not (cli.project / "draft").exists()

    for number, survivor in enumerate(survivors):
        survivor.submit(source("w", held(f"slot{number}", 1, 1)))
    wait_until(lambda: starts(cluster, "slot0", "slot1") == [1, 1], what="both slots to be free")


@pytest.mark.parametrize("fault", ["cut off from the database", "frozen"])
def test_a_lost_holders_calls_are_over_before_another_takes_the_run(cluster_with, fault):
    cluster = cluster_with("--lease-seconds", 6)
    holder, other = cluster.executors
    node = held("a", 500, 40)
    node["bash"] = f'echo $$ > "$HOME/pid"\n{node["bash"]}'
    run = holder.submit(source("w", node))
    wait_for_node(cluster, "a")
    shell = psutil.Process(int(Path(cluster.cli.env["HOME"], "pid").read_text()))

    holder.freeze() if fault == "frozen" else holder.to_database.stall()
    wait_until(lambda: not shell.is_running() or shell.status() == psutil.STATUS_ZOMBIE)
    live = "SELECT count(*) FROM executor_leases JOIN executor_runs USING (holder)"
    assert cluster.sql(f"{live} WHERE invocation = 1 AND expires_at > %s", time.time()) == [(1,)]

    paused = other.settled(run)
    assert result(paused) == ("paused", 500, 40, False) and "in flight" in paused.error
    holder.wake()
    holder.to_database.mend()
    holder.process.wait_for("run_lost")
    release(cluster, "a")
    assert result(other.settled(holder.resume(run))) == ("completed", 1000, 80, False)
    assert_nothing_is_lost_or_overwritten(cluster)


@pytest.mark.parametrize(
    ("node", "last_step"),
    [
        (script("b", 0), "executor_service.processes.running._spawn"),
        (function("b", 0, "on_a_thread"), "executor_service.functions.calling._start"),
        (model_call("b", "anthropic"), "anyio.connect_tcp"),
    ],
    ids=["script", "function", "model"],
)
def test_a_holder_that_froze_while_starting_a_node_does_not_start_it_on_waking(
    cluster_with, node, last_step
):
    cluster = cluster_with(*SHORT_LEASE)
    holder, other = cluster.executors
    trap = {"id": "a", "call": "tests.chaos.functions:freezes_before"}
    trap["with"] = {"target": last_step}
    run = holder.submit(source("w", *chain(trap, node), on_uncertain="rerun"))
    done = other.settled(run)
    assert (result(done)[0], done.invocation) == ("completed", 2)

    holder.wake()
    holder.process.wait_for("run_lost")
    (evidence,) = gather(cluster)
    assert [note.what for note in evidence.notes].count("began") == 1


def test_a_commit_whose_answer_is_lost_until_after_a_takeover_stands(cluster_with):
    cluster = cluster_with(*SHORT_LEASE)
    holder, other = cluster.executors
    first = {"id": "a", "call": "tests.chaos.functions:reports_once_released"}
    run = holder.submit(source("w", *chain(first, paid("b", 60, 6))))
    wait_for_node(cluster, "a")

    holder.to_database.hold_replies()
    release(cluster, "a")
    assert result(other.settled(run)) == ("paused", 40, 4, False)
    holder.to_database.cut()
    holder.to_database.mend()
    # It ships in order, so by the end of a later run it has dealt with the lost answer.
    holder.submit(source("w", bash("later", "true")), wait=True)

    assert result(other.settled(other.resume(run))) == ("completed", 100, 10, False)
    assert_nothing_is_lost_or_overwritten(cluster)
