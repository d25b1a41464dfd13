"""Archon's rows as our events. They get their sequence numbers when they are sent."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import accumulate

from accounting_service.ledger.reports import validate
from accounting_service.prices.catalog import list_price
from accounting_service.prices.rates import set_cost
from executor_service.delivery.events import brief
from executor_service.graph.usage import usage_from_fields
from runtally.importers.archon_source import Json, SourceRow, SourceRun
from runtally.recorder.journal import completion
from runtally_api.accounting.v1.events_pb2 import Event, NodeStarted, Usage

LABEL_KEY, LABEL_VALUE = "source", "archon"
_ENDED = ("completed", "failed", "cancelled", "paused")
_COST_TOLERANCE = 1.01
_MODEL_KEYS = {"tokens", "cost_usd", "model_usage", "num_turns", "stop_reason"}


class Translator:
    """Translates one run. Each list that it yields is one fact: an event, after its chunks."""

    def __init__(
        self, run: SourceRun, children: set[str], read_output: Callable[[Json], str]
    ) -> None:
        self._run, self._children, self._read_output = run, children, read_output
        self._invocation = 0
        self._time = run.started_at or run.completed_at or datetime.fromtimestamp(0, UTC)
        self._attempts: Counter[tuple[str, str]] = Counter()
        self._unended: dict[str, Event] = {}
        self._iterations: dict[str, str] = {}
        self.malformed_rows = 0

    def facts(self, rows: Iterable[SourceRow]) -> Iterator[list[Event]]:
        for row in rows:
            self._time = row.time or self._time
            if row.type == "workflow_started" or not self._invocation:
                yield [self._invocation_started()]
            yield from self._row_facts(row)
        if not self._invocation:
            yield [self._invocation_started()]
        if self._run.status in _ENDED:
            yield [self._invocation_ended(self._run.status, self._run.metadata)]

    def _row_facts(self, row: SourceRow) -> Iterator[list[Event]]:
        data = row.data or {}
        about_node = row.type in ("node_started", "node_completed", "node_failed", "node_skipped")
        if about_node and (row.data is None or not row.step):
            self.malformed_rows += 1
        step = _name(row.step) or "(unnamed)"
        if row.type == "workflow_resumed":
            yield [self._invocation_ended("failed", data)]
        elif row.type == "loop_iteration_started":
            self._iterations[step] = _iteration(data)
        elif row.type == "node_started":
            yield [self._start(step, data, _started(data))]
        elif row.type == "approval_requested" and step not in self._unended:
            yield [self._start(step, data, NodeStarted(kind="approval", spends_nothing=True))]
        elif row.type == "node_skipped":
            event = self._new_attempt(step, data)
            event.node_skipped.reason = _text(data, "reason")
            yield [event]
        elif row.type in ("node_completed", "node_failed"):
            yield from self._end(row, step, data)

    def _end(self, row: SourceRow, step: str, data: Json) -> Iterator[list[Event]]:
        # These rows repeat the usage of a group's body or of a sub-run, which has its own rows.
        repeats = data.get("aggregate") is True or data.get("type") == "workflow"
        if repeats and step not in self._unended:
            kind = _name(_text(data, "type")) or "loop_group"
            yield [self._start(step, data, NodeStarted(kind=kind))]
        start = self._unended.pop(step, None)
        if start is None:
            event = self._new_attempt(step, data)
        else:
            event = self._event(step, start.iteration, start.attempt)
        usage: Usage | None = None
        if repeats:
            usage = Usage() if self._child_is_gone(data) else None
        elif _MODEL_KEYS & data.keys() or (row.data is None and start is None):
            usage = _usage(data, start.node_started.model if start else "", self._time)
        if row.type == "node_completed":
            structured = "structured_output" in data
            events = completion(event, self._read_output(data), structured=structured)
        else:
            events, event.node_failed.error = [event], _text(data, "error")
        if usage is not None:
            getattr(event, row.type).usage.CopyFrom(usage)
        yield events

    def _child_is_gone(self, data: Json) -> bool:
        if data.get("type") != "workflow" or not _MODEL_KEYS & data.keys():
            return False
        child = _text(data, "child_run_id")
        return child not in self._children if child else not self._children

    def _invocation_started(self) -> Event:
        self._invocation += 1
        self._attempts.clear()
        self._unended.clear()
        event = self._event()
        started = event.invocation_started
        started.workflow = _name(self._run.workflow)
        started.labels[LABEL_KEY] = LABEL_VALUE
        started.cause = "start" if self._invocation == 1 else "resume"
        if self._run.parent_id not in ("", self._run.id):
            started.parent_run_id = self._run.parent_id
            started.parent_node_id = _name(_text(self._run.metadata, "parent_node_id"))
        return event

    def _invocation_ended(self, status: str, details: Json) -> Event:
        event = self._event()
        event.invocation_ended.status = status
        event.invocation_ended.error = _text(details, "error")
        return event

    def _start(self, step: str, data: Json, started: NodeStarted) -> Event:
        event = self._unended[step] = self._new_attempt(step, data)
        event.node_started.CopyFrom(started)
        return event

    def _new_attempt(self, step: str, data: Json) -> Event:
        # Only some rows name their iteration, and then only that of the innermost group.
        groups = accumulate(step.split(".")[:-1], lambda outer, inner: f"{outer}.{inner}")
        enclosing = ".".join(filter(None, map(self._iterations.get, groups)))
        iteration = (enclosing or (_iteration(data) if "." in step else ""))[:200]
        self._attempts[step, iteration] += 1
        return self._event(step, iteration, self._attempts[step, iteration])

    def _event(self, node_id: str = "", iteration: str = "", attempt: int = 0) -> Event:
        event = Event(
            run_id=self._run.id,
            invocation=self._invocation,
            node_id=node_id,
            iteration=iteration,
            attempt=attempt,
        )
        event.time.FromDatetime(self._time)
        return event


def _started(data: Json) -> NodeStarted:
    kind = _text(data, "type") or "prompt"
    # Old rows name no provider, but a model was called all the same.
    provider = _text(data, "provider") or ("unknown" if kind in ("prompt", "loop") else "")
    return NodeStarted(kind=kind, provider=provider, model=_text(data, "model"))


def _usage(data: Json, requested_model: str, time: datetime) -> Usage:
    tokens, cost = data.get("tokens"), data.get("cost_usd")
    if not isinstance(tokens, dict):
        # Old rows have a cost alone. Without a model it is kept as stated.
        at_least_nothing = {"input_tokens": 0, "output_tokens": 0, "cost_usd": cost}
        usage = usage_from_fields({} if cost is None else at_least_nothing)
        usage.partial = True
        return usage
    usage = usage_from_fields(
        {
            "input_tokens": tokens.get("input"),
            "output_tokens": tokens.get("output"),
            "cache_read_tokens": tokens.get("cacheRead"),
            "cache_write_tokens": tokens.get("cacheWrite"),
            "cost_usd": cost,
        }
    )
    models = data.get("model_usage")
    resolved = _text(models, "resolved") if isinstance(models, dict) else ""
    usage.model, usage.model_assumed = resolved or requested_model, not resolved
    # A row is the sum of many responses, and a tier's higher rate applies only to a single one.
    usage.remainder = True
    usage.partial = _cost_exceeds_tokens(usage, time)
    return usage


def _cost_exceeds_tokens(usage: Usage, time: datetime) -> bool:
    """Archon's tokens leave out subagents and side requests, which only its cost gives away."""
    report = validate(usage, "", 0)
    if not report.stated_cost or (price := list_price(usage.model, time)) is None:
        return False
    # The most that the tokens can have cost: as one request, with every cache write for an hour.
    report.remainder = False
    if price.base.cache_write_1h is not None:
        report.cache_write_1h = report.amount.cache_write
    set_cost(report, price)
    return report.stated_cost > report.amount.cost * _COST_TOLERANCE


def _iteration(data: Json) -> str:
    number = data.get("iteration")
    return str(number) if type(number) is int else ""


def _text(data: Json, key: str) -> str:
    value = data.get(key)
    return brief(value) if isinstance(value, str) else ""


def _name(text: str) -> str:
    return text[:256].replace("\0", "\N{REPLACEMENT CHARACTER}")
