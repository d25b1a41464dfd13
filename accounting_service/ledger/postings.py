"""What the calls of runs add to the spend table.

All usage is there several times, each time split in another way, so that any question is answered
from few rows. A row names its run's origin, and its model, by the ids of sets of traits.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache

from accounting_service.ledger.counting import count
from accounting_service.ledger.names import number_of, tidy_name
from accounting_service.ledger.nodes import Attempt, Node, NodeKey
from accounting_service.ledger.periods import QUARTER, QUARTERS_PER_DAY
from accounting_service.ledger.reports import Report
from accounting_service.ledger.runs import (
    LABEL,
    Run,
    Traits,
    call_signature,
    gap_times,
    last_closed_invocation,
    traits_of,
)
from accounting_service.ledger.sums import (
    NOTHING,
    UNKNOWN,
    Fate,
    Sum,
    add_to,
    total_of,
    without_zeros,
)
from service_kit.session_ids import whole_session


class Split(IntEnum):
    """What a row is of, besides its period, origin, model and fate."""

    PLAIN = 0
    # A node and, by quarter of an hour, a run.
    NODE = 1
    # A run and a session. These rows are by quarter of an hour only.
    RUN = 2
    # For standing budgets: its origin is a single label, and it has no model.
    LABEL = 3


_PLAIN, _NODE, _RUN, _LABEL = map(int, Split)

# split, span, start, run, origin, model, the node or session, fate
SpendKey = tuple[int, int, int, str, int, int, str, int]

MODEL_KEYS = ("model", "provider", "unpriced")


@lru_cache(maxsize=4096)
def id_of(traits: Traits) -> int:
    return number_of(repr(traits))


def label_id(key: str, value: str) -> int:
    return id_of(((LABEL + key, value),))


def session_of(attempt: Attempt, line: Report) -> str:
    return line.session_id or tidy_name(whole_session(attempt.session_id))


class Postings:
    def __init__(self) -> None:
        # Of each id that the rows use.
        self.traits: dict[int, Traits] = {}
        self.by_model: dict[str, Sum] = {}
        self.quarters: dict[SpendKey, Sum] = {}
        self._models: dict[tuple[str, str, str], int] = {}

    def name(self, traits: Traits) -> int:
        number = id_of(traits)
        self.traits[number] = traits
        return number

    def name_model(self, values: tuple[str, str, str]) -> int:
        number = self._models.get(values)
        if number is None:
            traits = tuple(each for each in zip(MODEL_KEYS, values, strict=True) if each[1])
            number = self._models[values] = self.name(traits)
        return number

    def rows(self) -> dict[SpendKey, Sum]:
        rows = without_zeros(self.quarters)
        for (split, _, start, _, origin, _, _, fate), amount in list(rows.items()):
            if split == _PLAIN:
                for trait in self.traits[origin]:
                    if trait[0].startswith(LABEL):
                        key = (_LABEL, 1, start, "", id_of((trait,)), 0, "", fate)
                        add_to(rows, key, amount)
        days: dict[SpendKey, Sum] = {}
        for (split, _, start, _, origin, model, name, fate), amount in rows.items():
            if split != _RUN:
                day = start - start % QUARTERS_PER_DAY
                add_to(days, (split, QUARTERS_PER_DAY, day, "", origin, model, name, fate), amount)
        return rows | without_zeros(days)


class Side:
    """Figures of one run, to be put into its sums and the postings, or to be taken out of them."""

    def __init__(self, postings: Postings, run_id: str, run: Run, takes_out: bool = False) -> None:
        self._postings, self._run_id, self._run = postings, run_id, run
        self._takes_out = takes_out
        self._gap_times = gap_times(run)
        self.origin = postings.name(traits_of(run.origin))
        self.last_closed = last_closed_invocation(run)
        # By fate, quarter, model's id, model and session.
        self.sums: dict[tuple[Fate, int, int, str, str], Sum] = {}

    def post(self, node_id: str, node: Node) -> None:
        for attempt in node.attempts:
            figure, start = count(attempt, self.last_closed), attempt.start
            for line in figure.lines:
                amount = self._add(node_id, figure.fate, line, attempt)
                if line.unpriced:
                    _tally(self._run.unpriced, line.unpriced, amount.unpriced)
                    signature = call_signature(node_id, start.provider, start.model)
                    _tally(self._run.unpriced_by_signature, signature, amount.unpriced)

    def close(self) -> None:
        run, by_model = self._run, self._postings.by_model
        groups: dict[tuple[Fate, str], list[Sum]] = {}
        for (fate, _, _, model, _), amount in self.sums.items():
            groups.setdefault((fate, model), []).append(amount)
        for (fate, model), amounts in groups.items():
            amount = total_of(amounts)
            add_to(by_model, model, amount)
            add_to(run.sums, fate, amount)
            if run.sums[fate] == NOTHING:
                del run.sums[fate]
        for line in lines_of_gaps(self._gap_times):
            self._add("", Fate.OPEN, line, None)
        rows, origin = self._postings.quarters, self.origin
        for (fate, quarter, number, _, session), amount in self.sums.items():
            add_to(rows, (_PLAIN, 1, quarter, "", origin, number, "", fate), amount)
            add_to(rows, (_RUN, 1, quarter, self._run_id, origin, number, session, fate), amount)

    def _add(self, node_id: str, fate: Fate, line: Report, attempt: Attempt | None) -> Sum:
        postings, quarter = self._postings, line.time // QUARTER
        amount = -line.amount if self._takes_out else line.amount
        provider = attempt.start.provider if attempt else ""
        session = session_of(attempt, line) if attempt else ""
        number = postings.name_model((line.model, provider, line.unpriced))
        add_to(self.sums, (fate, quarter, number, line.model, session), amount)
        key = (_NODE, 1, quarter, self._run_id, self.origin, number, node_id, fate)
        add_to(postings.quarters, key, amount)
        return amount


def lines_of_gaps(times: list[int]) -> Iterator[Report]:
    """What missing events spent is unknown, and belongs to no known model or node."""
    return (Report("", "", time, UNKNOWN) for time in times)


def post_run(run_id: str, run: Run, pages: Iterable[tuple[NodeKey, Node]]) -> Postings:
    """All that a run posts, given the pages of its nodes. It adds to the run's sums too."""
    postings = Postings()
    side = Side(postings, run_id, run)
    for key, page in pages:
        side.post(key[1], page)
    side.close()
    return postings


def _tally(counts: dict[str, int], name: str, change: int) -> None:
    if total := counts.pop(name, 0) + change:
        counts[name] = total
