"""Gathers what the witnesses saw, and what accounting says, for the checks to compare."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from runtally_api.accounting.v1 import accounting_pb2 as api
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import ExpectedEvents, Totals
from runtally_api.executor.v1.executor_pb2 import RunMetadata
from tests.chaos.cluster import PATIENTLY

ENDINGS = ("completed", "cancelled", "failed", "paused")


class Note(NamedTuple):
    """A line of the nodes' record, or a part of the model server's bill."""

    what: str
    node: tuple[str, str]
    at: float
    input: int = 0
    output: int = 0


class Write(NamedTuple):
    """A write to a run's row."""

    at: float
    writer: str
    old_status: str | None
    old_invocation: int | None
    status: str
    invocation: int
    error: str
    usage: Totals

    @property
    def claims(self):
        return self.invocation > (self.old_invocation or 0)

    @property
    def ends(self):
        return self.status in ENDINGS


class Stored(NamedTuple):
    """An event that was committed to the outbox, and whether its invocation held the run then."""

    event: Event
    held: bool


@dataclass
class RunEvidence:
    id: str
    workflow: str
    parent: "RunEvidence | None"
    children: list["RunEvidence"] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    stored: list[Stored] = field(default_factory=list)
    ledger_events: list[Event] = field(default_factory=list)
    ledger_usage: api.GetRunUsageResponse = field(default_factory=api.GetRunUsageResponse)
    asked_to_cancel: bool = False

    @property
    def root(self):
        return self.parent.root if self.parent else self

    @property
    def tree(self):
        return [self, *(below for child in self.children for below in child.tree)]

    def events(self, payload):
        return [each.event for each in self.stored if each.event.HasField(payload)]


def gather(cluster, cancelled=(), since=0.0):
    """The runs that were created after a time, sub-runs included."""
    runs = _written_runs(cluster, since)
    seen = set()
    batches = "SELECT run_id, held, events FROM witnessed_batches ORDER BY number"
    for run_id, held, content in cluster.sql(batches):
        for event in api.RecordEventsRequest.FromString(content).events:
            # A commit whose answer was lost is made again.
            identity = event.SerializeToString(deterministic=True)
            if run_id in runs and identity not in seen:
                seen.add(identity)
                runs[run_id].stored.append(Stored(event, held))
    notes = _notes(cluster)
    for run in runs.values():
        run.notes, run.asked_to_cancel = notes[run.id], run.id in cancelled
        _ask_accounting(cluster.ledger, run)
    return list(runs.values())


def _written_runs(cluster, since):
    query = """
        SELECT run_id, parent_id, workflow, ending, totals,
            at, writer, old_status, old_invocation, status, invocation
        FROM witnessed_writes
        WHERE root_id IN (SELECT id FROM executor_runs WHERE created_at > %s) ORDER BY number
    """
    runs = {}
    for run_id, parent_id, workflow, ending, totals, *write in cluster.sql(query, since):
        if run_id not in runs:
            runs[run_id] = RunEvidence(run_id, workflow, runs.get(parent_id))
            if parent_id:
                runs[parent_id].children.append(runs[run_id])
        usage = RunMetadata.FromString(totals or b"").usage
        runs[run_id].writes.append(Write(*write, json.loads(ending).get("error", ""), usage))
    return runs


def _notes(cluster):
    notes = defaultdict(list)
    for line in cluster.node_record.read_text().splitlines():
        what, run_id, node_id, iteration, at, *tokens = line.split()
        node = (node_id, iteration.strip("-"))
        notes[run_id].append(Note(what, node, float(at), *map(int, tokens)))
    for request in cluster.models.requests():
        run_id, _, node_id = request["tag"].partition("/")
        assert node_id, f"a model call that no run can be billed for: {request}"
        if request["status"] != 200:
            continue
        node, at = (node_id, ""), request["started_at"]
        if request["step"] == 1:
            notes[run_id].append(Note("began", node, at))
        notes[run_id].append(Note("spent", node, at, request["input"], request["output"]))
    return notes


def _ask_accounting(ledger, run):
    # Naming an invocation makes accounting answer even for a run of which it has nothing.
    expected = [ExpectedEvents(run_id=run.id, invocation=1, last_sequence=1)]
    request = api.GetRunUsageRequest(run_id=run.id, expected=expected)
    run.ledger_usage = ledger.GetRunUsage(request, **PATIENTLY)
    if run.stored:
        page = ledger.ListEvents(api.ListEventsRequest(run_id=run.id), **PATIENTLY)
        assert not page.next_page_token
        run.ledger_events = [each.event for each in page.events]
