"""The people of a chaos run: they start runs on any replica, and resume those that stop.

Runs that wait for a time or a quota are left to go on by themselves.
"""

import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import psycopg

from runtally_api.executor.v1 import executor_pb2 as api
from tests.support.waiting import PATIENCE_SECONDS

_ANSWER_SECONDS = 3
_BACKLOG = 20
_PASSING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    # By a server that is shutting down.
    grpc.StatusCode.CANCELLED,
}
_STOPPED_RUNS = """
    SELECT id, ending::json -> 'gate' IS NOT NULL FROM executor_runs
    WHERE status IN ('paused', 'failed') AND parent_id IS NULL
        AND coalesce(ending::json ->> 'pause', '') NOT IN ('wait', 'quota')
"""
_OPEN_RUNS = "SELECT count(*) FROM executor_runs WHERE status NOT IN ('completed', 'cancelled')"


class Traffic:
    """Use it with `with`. `surprises` holds the errors that no fault excuses."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._callers = ThreadPoolExecutor(16)
        self._starts = []
        self._leaving = threading.Event()
        self._attendant = threading.Thread(target=self._attend)
        self.cancelled = set()
        self.surprises = set()

    def __enter__(self):
        self._attendant.start()
        return self

    def __exit__(self, *_error):
        self._leaving.set()
        self._attendant.join()
        self._callers.shutdown(cancel_futures=True)

    def start(self, source, *, cancel_after=None, watch=False):
        self._starts.append(self._callers.submit(self._start, source, cancel_after, watch))

    def wait_for_room(self):
        """On a slow machine, faults would otherwise only pile up runs that never get going."""
        self._wait_while_runs_end(lambda left: left <= _BACKLOG)

    def finish(self):
        """Let all runs end. Returns the ids that StartRun answered with."""
        run_ids = [start.result() for start in self._starts]
        self._wait_while_runs_end(lambda left: not left and not self._cluster.outbox_depth())
        return run_ids

    def _wait_while_runs_end(self, enough):
        """Runs that are stuck are left for the checks to name."""
        fewest, since = float("inf"), time.monotonic()
        while time.monotonic() - since < PATIENCE_SECONDS:
            if enough(left := self._cluster.sql(_OPEN_RUNS)[0][0]):
                return
            if left < fewest:
                fewest, since = left, time.monotonic()
            time.sleep(0.1)

    def _start(self, source, cancel_after, watch):
        request = api.StartRunRequest(source=source, idempotency_key=uuid.uuid4().hex)
        run_id = self._insist("StartRun", request).run.run_id
        if cancel_after is not None:
            self.cancelled.add(run_id)
            time.sleep(cancel_after)
            self._insist("CancelRun", api.CancelRunRequest(run_id=run_id, abandon=True))
        elif watch:
            self._ask("WatchRun", api.WatchRunRequest(run_id=run_id))
        return run_id

    def _attend(self):
        while not self._leaving.wait(0.25):
            with suppress(psycopg.OperationalError):
                for run_id, at_gate in self._cluster.sql(_STOPPED_RUNS):
                    if at_gate:
                        request = api.DecideApprovalRequest(run_id=run_id, decision="approve")
                        self._ask("DecideApproval", request)
                    else:
                        self._ask("ResumeRun", api.ResumeRunRequest(run_id=run_id))
                    if self._leaving.is_set():
                        return

    def _insist(self, method, request):
        deadline = time.monotonic() + 2 * PATIENCE_SECONDS
        while (answer := self._ask(method, request)) is None:
            assert time.monotonic() < deadline, f"{method} got no answer: {self.surprises}"
            assert not self._leaving.wait(0.1)
        return answer

    def _ask(self, method, request):
        """None if it is worth asking again."""
        stub = random.choice(self._cluster.executors).stub
        try:
            answer = getattr(stub, method)(request, timeout=_ANSWER_SECONDS)
            return list(answer) if method == "WatchRun" else answer
        except grpc.RpcError as error:
            if error.code() in _PASSING:
                return None
            # The run has moved on since we looked, unless it is asking for --force.
            if error.code() is grpc.StatusCode.FAILED_PRECONDITION and method != "StartRun":
                if "--force" in error.details():
                    self.surprises.add(f"{method}: {error.details()}")
                return error
            self.surprises.add(f"{method}: {error.code().name}: {error.details()}")
            return None
