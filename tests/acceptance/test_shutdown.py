"""SIGTERM: not ready, finish what fits in the grace period, stop the rest, hand the runs on."""

import json

from runtally_api.accounting.v1 import accounting_pb2, events_pb2, usage_pb2
from tests.chaos.cluster import PATIENTLY, chain, source
from tests.chaos.scenes import figures_of, held, paid, release, result, starts, wait_for_node
from tests.support.waiting import wait_until

# No test waits this long, so a run that goes on was handed over.
LONG_LEASE = ("--lease-seconds", 3600)


def test_a_node_that_fits_in_the_grace_period_ends_and_the_run_goes_on_elsewhere(cluster_with):
    cluster = cluster_with(*LONG_LEASE, "--grace-seconds", 3600)
    leaving, staying = cluster.executors
    child = source("child", *chain(held("a", 40, 4), paid("b", 60, 6)))
    run = leaving.submit(source("w", {"id": "sub", "workflow": "child"}, uses=[child]))
    wait_for_node(cluster, "a")
    assert leaving.is_ready()

    leaving.terminate()
    wait_until(lambda: not leaving.is_ready())
    latecomer = leaving.submit(source("w", paid("late", 1, 1)))
    assert result(staying.settled(latecomer)) == ("completed", 1, 1, True)

    release(cluster, "a")
    leaving.process.finish(0)
    done = staying.settled(run)
    assert (result(done), done.invocation) == (("completed", 100, 10, True), 2)
    assert starts(cluster, "a", "b") == [1, 1]
    assert cluster.sql("SELECT count(*) FROM executor_leases") == [(1,)]


def test_calls_that_outlast_the_grace_period_are_stopped_with_their_usage(cluster_with):
    cluster = cluster_with(*LONG_LEASE, "--grace-seconds", 0)
    leaving, staying = cluster.executors
    asks = leaving.submit(source("w", held("asks", 500, 40)))
    reruns = leaving.submit(source("w", held("reruns", 500, 40), on_uncertain="rerun"))
    wait_until(lambda: starts(cluster, "asks", "reruns") == [1, 1])

    leaving.terminate()
    leaving.process.finish(0)
    paused = staying.settled(asks)
    assert result(paused) == ("paused", 500, 40, False)
    assert figures_of(paused.metadata.completed_usage) == (0, 0, True)
    request = accounting_pb2.ListCallsRequest(run_id=asks.run_id)
    (call,) = cluster.ledger.ListCalls(request, **PATIENTLY).calls
    assert call.state == usage_pb2.CALL_STATE_STOPPED
    assert call.stop_reason == events_pb2.STOP_REASON_SHUTDOWN

    release(cluster, "reruns")
    assert result(staying.settled(reruns)) == ("completed", 1000, 80, False)
    assert starts(cluster, "asks", "reruns") == [1, 2]


def test_an_executor_that_leaves_while_accounting_is_down_loses_no_event(cluster_with):
    cluster = cluster_with(*LONG_LEASE, "--grace-seconds", 0, executors=3, started=2)
    (first, second, third), (accounting,) = cluster.executors, cluster.accountants
    run = first.submit(source("w", held("a", 40, 4), on_uncertain="rerun"))
    wait_for_node(cluster, "a")
    accounting.front.stall()
    # This run's events wait for accounting, and so does the claim of the other.
    ahead = second.submit(source("w", paid("ahead", 1, 1)))
    wait_for_node(cluster, "ahead")

    first.terminate()
    wait_until(lambda: cluster.state_of(run) == ("pending", 1))
    second.terminate()
    wait_until(lambda: cluster.state_of(ahead) == ("pending", 1))
    accounting.front.mend()
    second.process.finish(0)

    release(cluster, "a")
    third.start()
    assert result(third.settled(run)) == ("completed", 80, 8, False)
    assert result(third.settled(ahead))[1:3] == (1, 1)


def test_accounting_stops_cleanly_with_a_stream_open(cluster_with):
    cluster = cluster_with(executors=1)
    (executor,), (accounting,) = cluster.executors, cluster.accountants
    run = executor.submit(source("w", held("a", 40, 4)))
    wait_until(lambda: executor.get(run).usage.input_tokens)

    accounting.terminate()
    log = accounting.process.finish(0).stderr
    assert {json.loads(line)["level"] for line in log.splitlines()} == {"info"}
    release(cluster, "a")
    accounting.start()
    assert result(executor.settled(run)) == ("completed", 40, 4, True)
