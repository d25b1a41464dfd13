"""Spend by any keys. The spend table answers if it can, and else the runs' events are recounted."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from functools import cache
from typing import Any

from sqlalchemy import Connection

from accounting_service.ledger.counting import count
from accounting_service.ledger.nodes import Attempt, Node, NodeKey
from accounting_service.ledger.periods import PERIODS, QUARTER, day_of, period_name
from accounting_service.ledger.postings import lines_of_gaps, session_of
from accounting_service.ledger.questions import Filters, matches
from accounting_service.ledger.reports import Report, is_provider_id, provider_ids_in
from accounting_service.ledger.runs import (
    SUB_RUN,
    Run,
    gap_times,
    last_closed_invocation,
    traits_of,
)
from accounting_service.ledger.sums import Fate, Sum, add_to, without_zeros
from accounting_service.store import mentions, replay, runs, spend, trees

_RUNS_AT_ONCE = 50
# The keys that a sub-run can take from its topmost ancestor.
_OF_THE_ROOT = ("workflow", "run")

# By the values of some keys, and then by fate.
Sums = dict[tuple[Any, ...], Sum]


@dataclass(frozen=True)
class Question:
    keys: Sequence[str]
    # On no period, as those are in `windows`.
    filters: Filters
    # Quarters of an hour. They do not overlap.
    windows: Sequence[range]
    zone: tzinfo
    include_sub_runs: bool = False

    @property
    def takes_from_roots(self) -> bool:
        return self.include_sub_runs and bool({*self.keys, *self.filters} & {*_OF_THE_ROOT})

    def narrowed(self, key: str, values: set[str]) -> "Question":
        return replace(self, filters={**self.filters, key: values})


def answer(connection: Connection, question: Question) -> Sums:
    if _needs_events(question):
        return _added(of_run for _, of_run in run_by_run(connection, question))
    if question.takes_from_roots:
        tops = answer(connection, _of_top_runs(question))
        return _added([tops, _of_sub_runs(connection, question)])

    periods = [key for key in question.keys if key in PERIODS]
    others = [key for key in dict.fromkeys(question.keys) if key not in PERIODS]
    keys = [*others, spend.TIME] if periods else others
    name_of = cache(lambda period, time: period_name(period, day_of(time, question.zone)))
    sums: Sums = {}
    for window in question.windows:
        found = spend.grouped(connection, keys, question.filters, window, question.zone)
        for row, amount in found.items():
            values = dict(zip(keys, row, strict=False))
            values |= {period: name_of(period, values[spend.TIME]) for period in periods}
            add_to(sums, (*(values[key] for key in question.keys), row[-1]), amount)
    return without_zeros(sums)


def can_rank(question: Question) -> bool:
    """Whether the first key can have very many values, of which the database finds the dearest."""
    key = question.keys[0]
    has_many = key == "run" or (key == "session" and not question.takes_from_roots)
    return has_many and key not in question.filters and not _needs_events(question)


def answer_for_dearest(connection: Connection, question: Question, count: int) -> Sums:
    """The answer for the dearest `count` values of the first key, and perhaps for some more."""
    key = question.keys[0]
    if not question.takes_from_roots:
        dearest = spend.dearest(connection, key, question.filters, question.windows, count)
        return answer(connection, question.narrowed(key, dearest))
    # A run that has no sub-runs can be among the dearest only by what it spent itself.
    sums, tops = _of_sub_runs(connection, question), _of_top_runs(question)
    run_ids = spend.dearest(connection, key, tops.filters, tops.windows, count)
    run_ids.update(row[0] for row in sums)
    return _added([sums, answer(connection, tops.narrowed(key, run_ids))])


def _needs_events(question: Question) -> bool:
    is_of_trees = "run" in question.filters and question.include_sub_runs
    return is_of_trees or not spend.can_answer({*question.keys, *question.filters})


def _added(parts: Iterable[Sums]) -> Sums:
    sums: Sums = {}
    for part in parts:
        for key, amount in part.items():
            add_to(sums, key, amount)
    return sums


def _of_top_runs(question: Question) -> Question:
    return replace(question, include_sub_runs=False).narrowed(SUB_RUN, {""})


def _of_sub_runs(connection: Connection, question: Question) -> Sums:
    """Their part of the answer, under the workflow and id of their topmost ancestors."""
    own = {key: each for key, each in question.filters.items() if key not in _OF_THE_ROOT}
    on_roots = {key: each for key, each in question.filters.items() if key in _OF_THE_ROOT}
    by_run = replace(question, keys=["run", *question.keys], filters=own, include_sub_runs=False)
    sums: Sums = {}
    # A question that names no run is answered from far fewer rows.
    if not answer(connection, Question([], {SUB_RUN: {"yes"}}, question.windows, question.zone)):
        return sums
    below = answer(connection, by_run.narrowed(SUB_RUN, {"yes"}))
    roots = _roots(connection, {row[0] for row in below})
    for (run_id, *row, fate), amount in below.items():
        if matches(roots[run_id], on_roots):
            values = (roots[run_id].get(key, v) for key, v in zip(question.keys, row, strict=True))
            add_to(sums, (*values, fate), amount)
    return sums


def _roots(connection: Connection, run_ids: set[str]) -> dict[str, dict[str, str]]:
    """For each run, the id and workflow of its topmost ancestor that has events."""
    known = runs.load_with_ancestors(connection, run_ids)
    roots = {}
    for run_id in run_ids & known.keys():
        above = trees.ancestors(run_id, known[run_id].origin.parent_run_id, known)
        root = [run_id, *(each for each in above if each in known)][-1]
        roots[run_id] = {"run": root, "workflow": known[root].origin.workflow}
    return roots


def run_by_run(
    connection: Connection, question: Question, first_run_id: str = ""
) -> Iterator[tuple[str, Sums]]:
    """The answer from each run that may have a part in it, by run id. Rows are oldest first."""
    run_ids = sorted(each for each in _runs_to_read(connection, question) if each >= first_run_id)
    for start in range(0, len(run_ids), _RUNS_AT_ONCE):
        found = replay.recount(connection, run_ids[start : start + _RUNS_AT_ONCE])
        roots = _roots(connection, set(found.runs)) if question.takes_from_roots else {}
        for run_id, run in sorted(found.runs.items()):
            about = dict(traits_of(run.origin)) | {"run": run_id} | roots.get(run_id, {})
            lines = sorted(_lines(run, found.nodes[run_id]), key=lambda each: each[0].time)
            sums: Sums = {}
            for line, fate, own in lines:
                quarter, values = line.time // QUARTER, about | own
                if matches(values, question.filters) and any(
                    quarter in w for w in question.windows
                ):
                    row = (
                        period_name(key, day_of(quarter, question.zone))
                        if key in PERIODS
                        else values.get(key, "")
                        for key in question.keys
                    )
                    add_to(sums, (*row, fate), line.amount)
            yield run_id, without_zeros(sums)


def _runs_to_read(connection: Connection, question: Question) -> set[str]:
    filters = question.filters
    if "run" in filters:
        load = runs.load_with_descendants if question.include_sub_runs else runs.load
        return set(load(connection, filters["run"]))
    if "response" in filters and all(map(is_provider_id, filters["response"])):
        return mentions.runs_that_mention(connection, filters["response"])
    left_out = ("node", "response", *(_OF_THE_ROOT if question.include_sub_runs else ()))
    narrowing = {key: values for key, values in filters.items() if key not in left_out}
    by_run = Question(["run"], narrowing, question.windows, question.zone)
    return {run_id for run_id, _ in answer(connection, by_run)}


def _lines(run: Run, nodes: dict[NodeKey, Node]) -> Iterator[tuple[Report, Fate, dict[str, str]]]:
    """Each with the values of the keys that are not the run's."""
    last_closed = last_closed_invocation(run)
    for key, node in sorted(nodes.items()):
        for attempt in node.attempts:
            figure = count(attempt, last_closed)
            for line in figure.lines:
                values = {
                    "model": line.model,
                    "provider": attempt.start.provider,
                    "unpriced": line.unpriced,
                    "node": key[1],
                    "session": session_of(attempt, line),
                    "response": _response_name(key, attempt, line),
                }
                yield line, figure.fate, values
    yield from ((line, Fate.OPEN, {}) for line in lines_of_gaps(gap_times(run)))


def _response_name(key: NodeKey, attempt: Attempt, line: Report) -> str:
    """An id that is not a provider's follows the attempt in which it is unique."""
    name = line.response_id or "".join(line.aliases)
    if known := provider_ids_in([name]):
        return known[0]
    parts = (*key, f"{attempt.invocation}.{attempt.number}", name.replace("\0", "#"))
    return "/".join(filter(None, parts))
