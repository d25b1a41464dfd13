"""Where the money went, over a window of days."""

from __future__ import annotations

import csv
import io
from decimal import Decimal
from typing import TYPE_CHECKING

from runtally.reports import figures
from runtally.reports.figures import LEGS
from runtally.reports.gather import pages
from runtally.reports.plain_text import one_line
from runtally.reports.run_json import Json, efficiency_json
from runtally.reports.summary import caveats
from runtally.reports.tables import NO_KEY, Document, Table, usage_table, waste_table
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest, GetSpendResponse
from service_kit.errors import Unavailable

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub

_LARGEST_PAGE = 10_000
_MOST_READS = 5
_FORMULA_STARTS = ("=", "+", "-", "@")
_WASTE_PARTS = ("failed", "superseded", "repeated")


async def gather_spend(
    accounting: AccountingServiceAsyncStub, request: GetSpendRequest
) -> GetSpendResponse:
    """All pages as one. Usage that arrives between two pages can move a row across the break."""
    request.page_size = _LARGEST_PAGE
    for _ in range(_MOST_READS):
        request.page_token = ""
        spend, *later = await pages(accounting.GetSpend, request)
        if all((page.total, page.waste) == (spend.total, spend.waste) for page in later):
            for page in later:
                spend.rows.extend(page.rows)
            return spend
    raise Unavailable(
        "usage kept arriving while the rows were read, so they would not add up; "
        "try again, or end the window with --until before today"
    )


def spend_json(request: GetSpendRequest, spend: GetSpendResponse) -> Json:
    return {
        "rows": [
            {
                "key": row.key,
                "usage": figures.totals_json(row.usage),
                **efficiency_json(row.usage, row.waste),
            }
            for row in spend.rows
        ],
        "total": figures.totals_json(spend.total),
        **efficiency_json(spend.total, spend.waste),
        "unpriced": list(spend.unpriced),
        "by": request.by,
        "since": request.since or None,
        "until": request.until or None,
        "time_zone": request.time_zone or "UTC",
        "note": figures.LIST_PRICES,
    }


def spend_csv(spend: GetSpendResponse) -> str:
    """One line per row and none for the total, so that a column can be summed as it is."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    waste_columns = [f"{part}_cost_usd" for part in _WASTE_PARTS]
    writer.writerow(["key", *LEGS, "cost_usd", *waste_columns, "complete", "cost_complete"])
    for row in spend.rows:
        key, usage = one_line(row.key), row.usage
        costs = [usage, *(getattr(row.waste, part) for part in _WASTE_PARTS)]
        writer.writerow(
            [
                f"'{key}" if key.lstrip().startswith(_FORMULA_STARTS) else key,
                *(figures.count_of(usage, leg) for leg in LEGS),
                *(_PlainDecimal(part.cost_usd) if part.cost_usd else None for part in costs),
                str(usage.complete).lower(),
                str(usage.cost_complete).lower(),
            ]
        )
    return text.getvalue()


class _PlainDecimal(Decimal):
    """A number to the csv module, written without an exponent."""

    def __str__(self) -> str:
        return f"{self:f}"


def window_in_words(request: GetSpendRequest) -> str:
    since, until = request.since, request.until
    days = f"{since and f'from {since}'} {until and f'through {until}'}".strip() or "all time"
    return f"{days} ({request.time_zone or 'UTC'})"


def spend_table(by: str, spend: GetSpendResponse) -> Table:
    rows = [(row.key or NO_KEY, row.usage, row.waste) for row in spend.rows]
    rows.append(("Total", spend.total, spend.waste))
    header = by[:1].upper() + by[1:]
    base = usage_table(f"By {by}", [header], (([key], usage) for key, usage, _ in rows))
    return Table(
        base.title,
        [*base.headers[:-1], "Thrown away", "Cache hits", ""],
        [
            [
                *cells[:-1],
                str(figures.cost_share(waste.total, usage)),
                str(figures.cache_hit_rate(usage)),
                cells[-1],
            ]
            for cells, (_, usage, waste) in zip(base.rows, rows, strict=True)
        ],
        range(1, len(base.headers) + 1),
    )


def spend_report(request: GetSpendRequest, spend: GetSpendResponse) -> Document:
    return Document(
        f"Spend by {request.by}, {window_in_words(request)}",
        [],
        [spend_table(request.by, spend), waste_table(spend.total, spend.waste)],
        [*caveats(spend.total, spend.unpriced), figures.LIST_PRICES],
    )
