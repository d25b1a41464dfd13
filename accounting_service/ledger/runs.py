"""What is known of a run as a whole, and which of its events are missing."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from msgspec import field
from msgspec.structs import replace

from accounting_service.ledger.entries import Entry, Sender
from accounting_service.ledger.names import MAX_NODE_ID_BYTES, tidy_name
from accounting_service.ledger.nodes import Position
from accounting_service.ledger.sums import UNKNOWN, Fate, Stored, Sum, total_of
from runtally_api.accounting.v1.usage_pb2 import ExpectedEvents
from service_kit.callers import labels_of

MAX_ERROR_LENGTH = 1024
LABEL = "label:"
# The key of a trait that only sub-runs have.
SUB_RUN = "sub-run"
_EXECUTOR_CAUSES = ("start", "resume", "decision", "takeover", "cancel")

# Keys and their values, none of which is empty.
Traits = tuple[tuple[str, str], ...]


class Invocation(Stored):
    first_time: int
    last_time: int
    events: int = 0
    last_sequence: int = 0
    # The sequence of its invocation_ended, and what that said.
    ended: int = 0
    status: str = ""
    error: str = ""
    # Its sender promised an invocation_ended.
    will_end: bool = False


class Origin(Stored):
    """From the run's earliest invocation_started."""

    position: Position | None = None
    workflow: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    parent_run_id: str = ""
    parent_node_id: str = ""
    source: str = "recorder"
    project: str = ""
    user: str = ""
    # The team whose tokens may read it.
    team: str = ""


class Run(Stored):
    invocations: dict[int, Invocation] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    # The figures of its own calls.
    sums: dict[Fate, Sum] = field(default_factory=dict)
    # The description of each price that its reports name.
    prices: dict[int, str] = field(default_factory=dict)
    # How many of its reports lack each price.
    unpriced: dict[str, int] = field(default_factory=dict)
    # The same reports, counted by the `call_signature` of their call.
    unpriced_by_signature: dict[str, int] = field(default_factory=dict)
    # Its events are session_observed, and accounting numbers them.
    is_session: bool = False
    # Some of its reports are.
    voided: bool = False
    # Set if all its events have this one, so that no executor has a part in it.
    sender: Sender | None = None


class Spent(Stored):
    """What a budget needs to know of some runs. Never changed in place."""

    amount: Sum = field(default_factory=Sum)
    # How many reports lack each price.
    unpriced: dict[str, int] = field(default_factory=dict)
    unpriced_by_signature: dict[str, int] = field(default_factory=dict)

    def __add__(self, other: "Spent") -> "Spent":
        return Spent(
            self.amount + other.amount,
            _added(self.unpriced, other.unpriced),
            _added(self.unpriced_by_signature, other.unpriced_by_signature),
        )

    def __neg__(self) -> "Spent":
        return Spent(-self.amount, _negated(self.unpriced), _negated(self.unpriced_by_signature))


def _added(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    counts = {name: first.get(name, 0) + second.get(name, 0) for name in first | second}
    return {name: count for name, count in counts.items() if count}


def _negated(counts: dict[str, int]) -> dict[str, int]:
    return {name: -count for name, count in counts.items()}


def call_signature(node_id: str, provider: str, model: str) -> str:
    """Calls with the same signature are expected to be answered by the same models."""
    return f"{provider} {model}" if provider else f" {node_id}"


def spent_by(run: Run) -> Spent:
    return Spent(total_of(run.sums.values()), dict(run.unpriced), dict(run.unpriced_by_signature))


def spent_by_all(runs: Iterable[Run]) -> Spent:
    return sum(map(spent_by, runs), Spent())


def surely_new(run: Run, entries: Iterable[Entry]) -> bool:
    """Whether the entries are in order, and each follows all that is stored of its invocation."""
    number = last = 0
    for entry in entries:
        if entry.invocation > number:
            number, stored = entry.invocation, run.invocations.get(entry.invocation)
            last = stored.last_sequence if stored else 0
        if entry.sequence <= last or entry.invocation < number:
            return False
        last = entry.sequence
    return True


def note_entry(run: Run, entry: Entry) -> None:
    time = entry.time
    if entry.reports and entry.reports[0].voided:
        run.voided = True
    if entry.sender != run.sender:
        run.sender = None if run.invocations else entry.sender
    if entry.sender and run.origin.position is None:
        run.origin = sent_by(entry.sender, Origin())
    invocation = run.invocations.get(entry.invocation)
    if invocation is None:
        invocation = run.invocations[entry.invocation] = Invocation(time, time)
    is_lost = entry.kind == "event_lost"
    if not is_lost:
        invocation.events += 1
    if entry.sequence > invocation.last_sequence:
        invocation.last_sequence = entry.sequence
    if time > invocation.last_time:
        invocation.last_time = time
    elif time < invocation.first_time:
        invocation.first_time = time
    if entry.node_id or is_lost or entry.agent:
        return
    position = (entry.invocation, entry.sequence)
    if entry.kind == "invocation_ended":
        if entry.sequence > invocation.ended:
            invocation.ended = entry.sequence
            invocation.status = tidy_name(entry.payload.status)
            invocation.error = _both_ends(entry.payload.error)
        return
    invocation.will_end |= entry.payload.will_end
    if run.origin.position is None or position < run.origin.position:
        started = entry.payload
        run.origin = Origin(
            position,
            tidy_name(started.workflow),
            tidy_labels(started.labels),
            started.parent_run_id,
            started.parent_node_id[:MAX_NODE_ID_BYTES],
            tidy_name(started.source) or _source_of(started),
            tidy_name(started.project),
            tidy_name(started.user),
            tidy_name(started.team),
        )
        if entry.sender:
            run.origin = sent_by(entry.sender, run.origin)


def sent_by(sender: Sender, origin: Origin) -> Origin:
    """A token's names replace whatever its events say."""
    labels = dict(sorted((origin.labels | labels_of(sender.user, sender.team)).items()))
    return replace(origin, labels=labels, user=sender.user or origin.user, team=sender.team)


def may_be_same(first: str, second: str) -> bool:
    """Of two teams or two users, either of which may be unknown."""
    return first == second or not (first and second)


def _source_of(started: Any) -> str:
    if started.labels.get("source") == "archon":
        return "archon"
    return "runtally" if started.cause in _EXECUTOR_CAUSES else "recorder"


def traits_of(origin: Origin) -> Traits:
    """What a run's spend can be grouped and filtered by."""
    traits = [
        ("workflow", origin.workflow),
        ("source", origin.source),
        ("project", origin.project),
        ("user", origin.user),
        (SUB_RUN, origin.parent_run_id and "yes"),
    ]
    traits += [(LABEL + key, value) for key, value in origin.labels.items()]
    return tuple(trait for trait in traits if trait[1])


def tidy_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {tidy_name(key): tidy_name(labels[key]) for key in sorted(labels)}


def last_closed_invocation(run: Run) -> int:
    """Nothing runs any more in this invocation or an earlier one."""
    if not run.invocations:
        return 0
    latest = max(run.invocations)
    return latest if run.invocations[latest].ended else latest - 1


def started_at(run: Run) -> int:
    return min(invocation.first_time for invocation in run.invocations.values())


def trees_of(roots: Iterable[str], runs: Mapping[str, Run]) -> Iterator[tuple[str, dict[str, Run]]]:
    """Each root with its tree, parents first. A run is in a tree once, even in a cycle."""
    children: dict[str, list[str]] = {}
    for run_id, run in runs.items():
        children.setdefault(run.origin.parent_run_id, []).append(run_id)
    for root in roots:
        order = [root]
        for run_id in order:
            order += [child for child in children.get(run_id, ()) if child != root]
        yield root, {run_id: runs[run_id] for run_id in order if run_id in runs}


def has_gap(run: Run, number: int) -> bool:
    invocation = run.invocations.get(number)
    return invocation is not None and invocation.events < invocation.last_sequence


def gap_times(run: Run) -> list[int]:
    """If events are missing or still to come, the times around which they may have spent."""
    invocations = run.invocations.values() if _missing_from(run, {}) else _unended(run)
    return [time for each in invocations for time in (each.first_time, each.last_time)]


def awaits_events(runs: Iterable[Run]) -> bool:
    return any(map(_unended, runs))


def _unended(run: Run) -> list[Invocation]:
    return [each for each in run.invocations.values() if each.will_end and not each.ended]


def missing_events(tree: Mapping[str, Run], expected: Iterable[ExpectedEvents]) -> int:
    last_sequences: dict[str, dict[int, int]] = {run_id: {} for run_id in tree}
    for each in expected:
        of_run = last_sequences.setdefault(each.run_id, {})
        of_run[each.invocation] = max(each.last_sequence, of_run.get(each.invocation, 0))
    return sum(
        _missing_from(tree.get(run_id) or Run(), of_run)
        for run_id, of_run in last_sequences.items()
    )


def _missing_from(run: Run, last_sequences: dict[int, int]) -> int:
    missing = sum(last for number, last in last_sequences.items() if number not in run.invocations)
    for number, invocation in run.invocations.items():
        missing += max(invocation.last_sequence, last_sequences.get(number, 0)) - invocation.events
    # An invocation that left no trace had at least one event.
    latest = max(run.invocations, default=0)
    accounted = {number for number in (*run.invocations, *last_sequences) if 0 < number <= latest}
    return missing + latest - len(accounted)


def usage_of(runs: Collection[Run], fates: Iterable[Fate] = tuple(Fate), missing: int = 0) -> Sum:
    amount = total_of(run.sums[fate] for run in runs for fate in fates if fate in run.sums)
    return amount + UNKNOWN if missing or awaits_events(runs) else amount


def _both_ends(error: str) -> str:
    """The cause of an error is often in its last line."""
    half = MAX_ERROR_LENGTH // 2
    return error if len(error) <= MAX_ERROR_LENGTH else f"{error[: half - 1]}…{error[-half:]}"
