"""When a run did what, and how long it took."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC

from google.protobuf.timestamp_pb2 import Timestamp

from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.executor.v1.executor_pb2 import RUN_STATUS_RUNNING, Run

WAITING_KINDS = ("wait", "approval")


def local_time(time: Timestamp, form: str = "%b %d %H:%M") -> str:
    return time.ToDatetime(UTC).astimezone().strftime(form)


def seconds(time: Timestamp) -> float:
    return time.seconds + time.nanos / 1e9


def seconds_taken(run: Run, now: float) -> float:
    """From its start until it last ended or paused, or until now while it runs."""
    end = now if run.status == RUN_STATUS_RUNNING else seconds(run.updated_at)
    return max(0.0, end - seconds(run.created_at))


def seconds_by_node(events: Iterable[Event]) -> dict[str, float]:
    """The time of each node's attempts that have ended. A wait's time includes its pauses."""
    began: dict[str, float] = {}
    taken: dict[str, float] = defaultdict(float)
    for event in events:
        kind, node_id = event.WhichOneof("payload"), event.node_id
        if event.iteration:
            continue
        if kind == "node_started":
            if node_id not in began or event.node_started.kind not in WAITING_KINDS:
                began[node_id] = seconds(event.time)
        elif kind in ("node_completed", "node_failed", "node_stopped") and node_id in began:
            taken[node_id] += max(0.0, seconds(event.time) - began.pop(node_id))
    return dict(taken)
