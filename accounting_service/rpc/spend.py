"""GetSpend."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from accounting_service.ledger.periods import PERIODS, quarters_between, quarters_named, zone_named
from accounting_service.ledger.questions import MAX_KEYS, read_filters, read_key
from accounting_service.ledger.sums import Fate, Sum, add_to, to_totals, total_of
from accounting_service.rpc.breakdowns import unpriced_names, waste_of
from accounting_service.store.questions import (
    Question,
    Sums,
    answer,
    answer_for_dearest,
    can_rank,
    run_by_run,
)
from runtally_api.accounting.v1 import spend_pb2 as pb
from service_kit.errors import InvalidArgument
from service_kit.paging import decode_page_token, fill_page, page_size

# More than any ledger has, and few enough for a LIMIT. A page's token may hold any number.
_MOST_ROWS = 2**62

_Rows = dict[tuple[str, ...], dict[Fate, Sum]]


def get_spend(connection: Connection, request: pb.GetSpendRequest, now: int) -> pb.GetSpendResponse:
    question = _question(request, now)
    size = page_size(request.page_size, default=1000, maximum=10_000)
    first_run_id, skip = decode_page_token(request.page_token, str, int) or ("", 0)
    keys, skip = question.keys, min(max(0, skip), _MOST_ROWS)

    # Nodes of different workflows are different nodes, whatever their names.
    hidden = ["workflow"] if "node" in keys and not {"workflow", "run"} & set(keys) else []
    in_all = replace(question, keys=["unpriced"])
    if "response" in keys:
        sums = answer(connection, in_all)
        items = _responses(connection, question, first_run_id, skip)
    elif can_rank(question):
        sums = answer(connection, in_all)
        dearest = answer_for_dearest(connection, question, skip + size + 1)
        items = _sorted(_rows(dearest, len(keys)), keys, False, skip)
    else:
        sums = answer(connection, replace(question, keys=[*keys, *hidden, "unpriced"]))
        items = _sorted(_rows(sums, len(keys) + len(hidden)), keys, bool(hidden), skip)
    by_fate: dict[Fate, Sum] = {}
    for (*_, fate), amount in sums.items():
        add_to(by_fate, Fate(fate), amount)

    response = pb.GetSpendResponse(
        total=to_totals(total_of(by_fate.values())),
        waste=waste_of(by_fate),
        unpriced=unpriced_names(key[-2] for key in sums),
    )
    response.next_page_token = fill_page(response.rows, items, size)
    return response


def _question(request: pb.GetSpendRequest, now: int) -> Question:
    if request.by and request.group_by:
        raise InvalidArgument("give by or group_by, not both")
    if len(request.group_by) > MAX_KEYS:
        raise InvalidArgument(f"group by at most {MAX_KEYS} keys, not {len(request.group_by)}")
    keys = [read_key(key) for key in request.group_by or [request.by or "model"]]
    filters, zone = read_filters(request.where), zone_named(request.time_zone)
    windows = [quarters_between(request.since, request.until, zone, now)]
    for period in PERIODS:
        if texts := filters.pop(period, None):
            named = [quarters_named(period, text, zone, now) for text in texts]
            windows = _overlaps(windows, named)
    return Question(keys, filters, windows, zone, request.include_sub_runs)


def _overlaps(windows: Sequence[range], others: Sequence[range]) -> list[range]:
    """The parts of the windows that lie in any of the others, each once."""
    overlaps = []
    for window in windows:
        start = window.start
        for other in sorted(others, key=lambda each: each.start):
            if overlap := range(max(start, other.start), min(window.stop, other.stop)):
                overlaps.append(overlap)
                start = overlap.stop
    return overlaps


def _rows(sums: Sums, width: int) -> _Rows:
    rows: _Rows = {}
    for key, amount in sums.items():
        add_to(rows.setdefault(key[:width], {}), Fate(key[-1]), amount)
    return rows


def _responses(
    connection: Connection, question: Question, first_run_id: str, skip: int
) -> Iterator[tuple[tuple[Any, ...], pb.SpendRow]]:
    """A page reads only its own runs, so a list of any length takes time in proportion."""
    for run_id, sums in run_by_run(connection, question, first_run_id):
        for number, (values, by_fate) in enumerate(_rows(sums, len(question.keys)).items(), 1):
            if run_id != first_run_id or number > skip:
                yield (run_id, number), _row(values, by_fate)


def _sorted(
    rows: _Rows, keys: Sequence[str], ends_in_workflow: bool, skip: int
) -> Iterator[tuple[tuple[Any, ...], pb.SpendRow]]:
    """By each key in turn, so that the rows which share a first key stand together."""
    shown = _name_nodes(rows, keys.index("node")) if ends_in_workflow else {v: v for v in rows}
    sizes: dict[tuple[str, ...], tuple[int, int]] = {}
    for values, by_fate in rows.items():
        for length in range(1, len(keys) + 1):
            cost, tokens = sizes.get(first := shown[values][:length], (0, 0))
            for each in by_fate.values():
                cost, tokens = cost - each.cost, tokens - each.input - each.output
            sizes[first] = cost, tokens

    def order(values: tuple[str, ...]) -> list[Any]:
        names = shown[values]
        return [
            names[n] if key in PERIODS else (sizes[names[: n + 1]], names[n])
            for n, key in enumerate(keys)
        ]

    for number, values in enumerate(sorted(sorted(rows), key=order)[skip:], skip + 1):
        row = _row(shown[values], rows[values])
        if ends_in_workflow:
            for key, value in zip([*keys, "workflow"], values, strict=True):
                row.where.add(key=key, value=value)
        yield ("", number), row


def _name_nodes(rows: _Rows, index: int) -> dict[tuple[str, ...], tuple[str, ...]]:
    """Each row's keys without their last, the workflow, which joins the node's name if it must."""
    workflows = Counter(node for node, _ in {(values[index], values[-1]) for values in rows})
    shown = {}
    for values in rows:
        *names, workflow = values
        if workflows[names[index]] > 1 and workflow:
            names[index] = f"{names[index]} ({workflow})".lstrip()
        shown[values] = tuple(names)
    return shown


def _row(values: tuple[str, ...], by_fate: Mapping[Fate, Sum]) -> pb.SpendRow:
    usage = to_totals(total_of(by_fate.values()))
    return pb.SpendRow(key=values[0], keys=values, usage=usage, waste=waste_of(by_fate))
