"""Gathers the usage found in one request into the ledger's events.

Nothing of a record is stored but what is named here, or in records.py, agents.py or spans.py.
"""

from collections import Counter
from dataclasses import dataclass, field

from accounting_service.ledger.periods import END_OF_TIME
from accounting_service.otlp.limits import check_usage_records
from accounting_service.otlp.records import Record, Resource
from runtally_api.accounting.v1.events_pb2 import Event, SessionObserved, Usage

RECORDS_PER_EVENT = 1000

_USER = ("user.email", "user.name", "user.account_uuid", "user.account_id", "user.id")


@dataclass(slots=True)
class Observation:
    event: Event
    # How many log records or spans it was made from.
    records: int = 0


@dataclass
class Observations:
    all: list[Observation] = field(default_factory=list)
    # How many records had usage that cannot be counted, by the reason.
    rejected: Counter[str] = field(default_factory=Counter)
    _open: dict[tuple[str, str, str], Observation] = field(default_factory=dict)
    _records: int = 0

    def add(
        self,
        record: Record,
        source: str,
        session_id: str,
        *,
        agent: str = "",
        usage: Usage | None = None,
        gap: str = "",
        parent_session_id: str = "",
    ) -> None:
        """`gap` says why a response's usage is missing."""
        self._records += 1
        check_usage_records(self._records)
        time = record.microseconds
        if not 0 < time < END_OF_TIME:
            self.rejected["a record with usage has no time in the years 1970 to 9998"] += 1
            return
        key = (source, session_id, agent)
        observation = self._open.get(key)
        if observation is None or observation.records >= RECORDS_PER_EVENT:
            observation = self._open[key] = Observation(Event(node_id=agent))
            self.all.append(observation)
            observed = observation.event.session_observed
            observed.session_id, observed.source, observed.telemetry = session_id, source, True
            _describe(observed, record.resource)
        observation.records += 1
        event, observed = observation.event, observation.event.session_observed
        if not event.HasField("time") or time < event.time.ToMicroseconds():
            event.time.FromMicroseconds(time)
        observed.user = observed.user or _user(record)
        observed.parent_session_id = observed.parent_session_id or parent_session_id
        if usage is not None:
            usage.time.FromMicroseconds(time)
            observed.responses.append(usage)
        if gap:
            observed.gaps.add(id=record.digest(), reason=gap).time.FromMicroseconds(time)


def _describe(observed: SessionObserved, resource: Resource) -> None:
    observed.project = resource.text("runtally.project")
    if observed.source == "otlp":
        observed.workflow = resource.text("service.name")
    observed.labels.update(resource.labels)


def _user(record: Record) -> str:
    own = record.attributes
    return record.resource.text("runtally.user") or own.text(*_USER) or record.resource.text(*_USER)
