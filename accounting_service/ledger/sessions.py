"""An agent's session, as its log and its telemetry show it.

Its events may overlap and repeat. Taking them in is a merge, which gives the same in any order.
"""

from bisect import bisect
from collections.abc import Iterable
from math import isfinite
from typing import Any, NamedTuple

from msgspec.structs import replace

from accounting_service.ledger.entries import (
    MAX_LABELS,
    MAX_NOTES,
    SESSION_RUN_PREFIX,
    Entry,
    Sender,
)
from accounting_service.ledger.identity import Rank, Sighting, absorb, pair
from accounting_service.ledger.names import tidy_name
from accounting_service.ledger.nodes import SESSION, Attempt, End, Node, NodeKey, Outcome, Start
from accounting_service.ledger.periods import QUARTER, read_time
from accounting_service.ledger.reports import Report, is_provider_id
from accounting_service.ledger.runs import LABEL, Origin, Run, may_be_same, sent_by
from accounting_service.ledger.sums import UNKNOWN
from runtally_api.accounting.v1.events_pb2 import LimitReading

_PROVIDERS = {"claude-code": "claude", "codex": "codex"}


def run_id_of(session_id: str) -> str:
    return SESSION_RUN_PREFIX + session_id


class Gap(NamedTuple):
    time: int
    agent: str
    reason: str


class Session:
    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.id = run_id.removeprefix(SESSION_RUN_PREFIX)
        self.responses: dict[Rank, dict[str, Sighting]] = {Rank.LOG: {}, Rank.TELEMETRY: {}}
        # The latest reading of each limit, with its time.
        self.limits: dict[str, tuple[int, bytes]] = {}
        # What describes the run. Each value follows the rank and time of the event that gave it.
        self._facts: dict[str, tuple[int, int, str]] = {}
        # The earliest and latest time of each agent.
        self._spans: dict[str, tuple[int, int]] = {}
        self._gaps: dict[str, Gap] = {}
        self._closed: set[str] = set()
        # The names of the tokens that have sent parts of it.
        self._sender = Sender("", "")

    @property
    def user(self) -> str:
        return self._sender.user or self.fact("user")

    def is_open_to(self, sender: Sender) -> bool:
        return all(map(may_be_same, self._sender, sender))

    def take(self, entry: Entry) -> bool:
        """Merges an event in, and says whether it added anything."""
        observed = entry.payload
        rank = Rank.TELEMETRY if observed.telemetry else Rank.LOG
        added = self._take_facts(entry, rank)
        added |= self._take_responses(entry, self.responses[rank], rank)
        for gap in observed.gaps:
            new = Gap(_time_of(gap, entry), entry.agent, tidy_name(gap.reason))
            added |= _keep(min, self._gaps, gap.id, new)
        closed = len(self._closed)
        self._closed.update(observed.closed_gaps)
        for reading in observed.limits:
            if isfinite(reading.used_percent):
                timed = (_time_of(reading, entry), reading.SerializeToString())
                added |= _keep(max, self.limits, tidy_name(reading.name), timed)

        times = [entry.time, *(report.time for report in entry.reports)]
        before = self._spans.get(entry.agent)
        times += before or ()
        self._spans[entry.agent] = span = (min(times), max(times))
        return added or span != before or len(self._closed) > closed

    def _take_facts(self, entry: Entry, rank: Rank) -> bool:
        observed = entry.payload
        fields = ("source", "parent_session_id", "project", "user", "workflow")
        facts = {field: getattr(observed, field) for field in fields}
        facts |= {LABEL + tidy_name(key): value for key, value in observed.labels.items()}
        known = self._sender
        self._sender = Sender(*map(max, known, entry.sender or known))
        added = self._sender != known
        for key, value in facts.items():
            if value:
                # A team sets these in its telemetry, and an import must not move its usage.
                order = -rank if key in ("user", "project") else rank
                added |= _keep(min, self._facts, key, (order, entry.time, tidy_name(value)))
        return added

    @staticmethod
    def _take_responses(entry: Entry, seen: dict[str, Sighting], rank: Rank) -> bool:
        added, agent, in_log = False, entry.agent, rank is Rank.LOG
        for report in entry.reports:
            name, time = report.response_id, report.time
            known = seen.get(name)
            if known is None:
                names = (name,) if is_provider_id(name) else ()
                seen[name] = Sighting(report, rank, names, report.aliases, time, agent, in_log)
                added = True
                continue
            merged = replace(known, aliases=tuple(sorted({*known.aliases, *report.aliases})))
            if _fullness(report, rank) > _fullness(known.report, rank):
                merged.report = report
            if report.remainder:
                merged.time = merged.report.time
                merged.agent = min(known.agent, agent)
            else:
                merged.time, merged.agent = min((known.time, known.agent), (time, agent))
            added |= merged != known
            seen[name] = merged
        return added

    def fact(self, key: str) -> str:
        return self._facts[key][2] if key in self._facts else ""

    def describe(self, run: Run) -> None:
        """Gives its run the origin and times that its events add up to."""
        keys = sorted(key for key in self._facts if key.startswith(LABEL))[:MAX_LABELS]
        parent = self.fact("parent_session_id")
        run.is_session = True
        run.origin = Origin(
            (1, 1),
            self.fact("workflow") or self.fact("source"),
            {key.removeprefix(LABEL): self.fact(key) for key in keys},
            parent and run_id_of(parent),
            parent and "subagents",
            self.fact("source"),
            self.fact("project"),
            self.fact("user"),
        )
        run.origin = sent_by(self._sender, run.origin)
        invocation = run.invocations[1]
        invocation.first_time = min(first for first, _ in self._spans.values())
        invocation.last_time = max(last for _, last in self._spans.values())
        invocation.ended, invocation.status = invocation.last_sequence, "completed"

    def open_gaps(self) -> list[Gap]:
        return sorted(gap for name, gap in self._gaps.items() if name not in self._closed)

    def sightings(self) -> list[Sighting]:
        """Each response once, whether the log has it, telemetry or both. Call it once only."""
        logged, sent = (list(seen.values()) for seen in self.responses.values())
        sent = _without_wrappers(sent)
        is_self_reported = any(self._sender)
        for each in (*logged, *sent):
            each.is_self_reported = is_self_reported
            if each.time != each.report.time:
                each.report = replace(each.report, time=each.time)
        if not (logged and sent):
            return logged or sent
        known = sorted(
            (each for each in logged if not each.report.remainder),
            key=lambda each: each.report.response_id,
        )
        pairs, rest = pair([(each, near(each.time)) for each in known], sent)
        for kept, other in pairs:
            voided = [each.report for each in (kept, other) if each.report.voided]
            absorb(kept, other)
            kept.report = voided[0] if voided else kept.report
        return logged + rest

    def nodes(self, counted: Iterable[Sighting], gaps: list[Gap]) -> dict[NodeKey, Node]:
        """A node for each of its agents, with one call that has what counts in this session."""
        start = Start(SESSION, provider=_PROVIDERS.get(self.fact("source"), ""))
        attempts, lines = {}, {agent: list[Report]() for agent in self._spans}
        for agent, (first, last) in self._spans.items():
            end = End(Outcome.COMPLETED, 1, last, all_reported=True)
            attempts[agent] = Attempt(
                1, 1, 1, first, last, start, end, session_id=self.id, settled=lines[agent]
            )
        for each in counted:
            lines[each.agent].append(each.report)
        used = {
            agent: sorted((line.time, line.model) for line in lines[agent]) or [(0, "")]
            for agent in {gap.agent for gap in gaps}
        }
        for gap in gaps:
            # What is missing was most likely spent on the model that answered before it.
            _, model = used[gap.agent][max(bisect(used[gap.agent], (gap.time, "")) - 1, 0)]
            lines[gap.agent].append(Report("", model, gap.time, UNKNOWN))
            attempt = attempts[gap.agent]
            if gap.reason and gap.reason not in attempt.notes and len(attempt.notes) < MAX_NOTES:
                attempt.notes += (gap.reason,)
        return {
            (self.run_id, agent, ""): Node((1, 1), (1, 1), [attempt])
            for agent, attempt in attempts.items()
        }


def _without_wrappers(sent: list[Sighting]) -> list[Sighting]:
    """A span that only wraps a response's own is among the aliases of that one, and ends later."""

    def order(each: Sighting) -> tuple[int, bool, str]:
        return each.time, not each.names, each.report.response_id

    inner: dict[str, tuple[int, bool, str]] = {}
    for each in sent:
        for alias in each.aliases:
            _keep(min, inner, alias, order(each))
    return [each for each in sent if inner.get(each.report.response_id, order(each)) >= order(each)]


def near(time: int) -> range:
    """A log dates a response by its start, and telemetry by its end."""
    return range(time - QUARTER, time + QUARTER)


def reading_of(timed: tuple[int, bytes]) -> LimitReading:
    reading = LimitReading.FromString(timed[1])
    reading.time.FromMicroseconds(timed[0])
    reading.name = tidy_name(reading.name)
    if read_time(reading.resets_at) is None:
        reading.ClearField("resets_at")
    return reading


def _time_of(message: Any, entry: Entry) -> int:
    return read_time(message.time) or entry.time


def _keep(choose: Any, kept: dict[str, Any], key: str, offered: Any) -> bool:
    before = kept.get(key)
    kept[key] = offered if before is None else choose(before, offered)
    return bool(kept[key] != before)


def _fullness(report: Report, rank: Rank) -> tuple[Any, ...]:
    """Prices play no part, so that an import after a change of prices adds nothing."""
    amount = report.amount
    tokens = amount.input + amount.output
    # Of several spans of one response, the innermost ends first and is closest to the provider.
    earliness = -report.time if rank is Rank.TELEMETRY and not amount.short else 0
    size = (report.time, -tokens) if report.remainder else (-amount.short, earliness, tokens)
    legs = (amount.cache_read, amount.cache_write, report.cache_write_1h or 0, amount.reasoning)
    details = (report.other_fees, report.terms or (), not report.model_assumed, report.model)
    return report.voided, amount.reports, size, -amount.short, legs, details, -report.time
