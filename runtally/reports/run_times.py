"""When a run did what, and how long it took."""

from collections import defaultdict
from datetime import UTC

from google.protobuf.timestamp_pb2 import Timestamp

from runtally.reports.run_view import RunView, top_level_id
from runtally_api.executor.v1.executor_pb2 import RUN_STATUS_RUNNING, Run


def local_time(time: Timestamp, form: str = "%b %d %H:%M") -> str:
    return time.ToDatetime(UTC).astimezone().strftime(form)


def seconds(time: Timestamp) -> float:
    return time.seconds + time.nanos / 1e9


def seconds_taken(run: Run, now: float) -> float:
    """From its start until it last ended or paused, or until now while it runs."""
    end = now if run.status == RUN_STATUS_RUNNING else seconds(run.updated_at)
    return max(0.0, end - seconds(run.created_at))


def seconds_by_node(view: RunView) -> dict[str, float]:
    """From each node's first call to its last, summed over the invocations."""
    moments: dict[tuple[str, int], list[float]] = defaultdict(list)
    for call in view.calls:
        if call.run_id == view.run.run_id and call.started_at.seconds and call.ended_at.seconds:
            key = (top_level_id(call.node_id, view.nodes), call.invocation)
            moments[key] += [seconds(call.started_at), seconds(call.ended_at)]
    taken: dict[str, float] = defaultdict(float)
    for (node_id, _), times in moments.items():
        taken[node_id] += max(times) - min(times)
    return dict(taken)
