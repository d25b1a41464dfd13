"""Where the money went, over a window of days."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING

from runtally.reports import figures
from runtally.reports.figures import LEGS
from runtally.reports.gather import pages
from runtally.reports.plain_text import one_line
from runtally.reports.run_json import Json, efficiency_json, time_json
from runtally.reports.summary import caveats
from runtally.reports.tables import NO_KEY, Document, Table, usage_table, waste_table
from runtally_api.accounting.v1.spend_pb2 import (
    Filter,
    GetSpendRequest,
    GetSpendResponse,
    SubscriptionLimit,
)
from service_kit.errors import Unavailable

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub

_LARGEST_PAGE = 10_000
_MOST_READS = 5
_MOST_LIMIT_LINES = 6
_FORMULA_STARTS = ("=", "+", "-", "@")
_WASTE_PARTS = ("failed", "superseded", "repeated")


def spend_request(
    by: Sequence[str],
    where: Iterable[tuple[str, str]] = (),
    since: str = "",
    until: str = "",
    time_zone: str = "",
    include_sub_runs: bool = False,
) -> GetSpendRequest:
    return GetSpendRequest(
        group_by=by or ["model"],
        where=[Filter(key=key, value=value) for key, value in where],
        since=since,
        until=until,
        time_zone=time_zone,
        include_sub_runs=include_sub_runs,
    )


def keys_of(request: GetSpendRequest) -> list[str]:
    return list(request.group_by) or [request.by or "model"]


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


def spend_json(
    request: GetSpendRequest, spend: GetSpendResponse, limits: Sequence[SubscriptionLimit] = ()
) -> Json:
    return {
        "rows": [
            {
                "key": row.key,
                "keys": list(row.keys),
                "usage": figures.totals_json(row.usage),
                **efficiency_json(row.usage, row.waste),
            }
            for row in spend.rows
        ],
        "total": figures.totals_json(spend.total),
        **efficiency_json(spend.total, spend.waste),
        "unpriced": list(spend.unpriced),
        "limits": [_limit_json(limit) for limit in limits],
        "by": keys_of(request)[0],
        "group_by": keys_of(request),
        "where": [{"key": each.key, "value": each.value} for each in request.where],
        "since": request.since or None,
        "until": request.until or None,
        "time_zone": request.time_zone or "UTC",
        "note": figures.LIST_PRICES,
    }


def _limit_json(limit: SubscriptionLimit) -> Json:
    reading = limit.reading
    return {
        "source": limit.source,
        "user": limit.user or None,
        "name": reading.name,
        "used_percent": reading.used_percent,
        "window_minutes": reading.window_minutes or None,
        "resets_at": time_json(reading.resets_at) if reading.HasField("resets_at") else None,
        "read_at": time_json(reading.time),
    }


def limit_lines(limits: Sequence[SubscriptionLimit]) -> list[str]:
    """Leaves out each reading whose limit has been reset since."""
    now, lines = datetime.now(UTC), []
    current = [
        limit
        for limit in limits
        if not limit.reading.HasField("resets_at") or limit.reading.resets_at.ToDatetime(UTC) > now
    ]
    for limit in current[:_MOST_LIMIT_LINES]:
        reading, whose = limit.reading, f" of {limit.user}" if limit.user else ""
        line = (
            f"{limit.source}'s {_window(reading.window_minutes) or reading.name} limit{whose} was "
            f"{reading.used_percent:g}% used at {reading.time.ToDatetime():%Y-%m-%d %H:%M} UTC"
        )
        if reading.HasField("resets_at"):
            line += f", and resets at {reading.resets_at.ToDatetime():%Y-%m-%d %H:%M}"
        lines.append(one_line(f"{line}."))
    if len(current) > len(lines):
        lines.append(f"--json has all {len(limits)} readings of limits.")
    return lines


def _window(minutes: int) -> str:
    for unit, length in (("day", 1440), ("hour", 60), ("minute", 1)):
        if minutes and not minutes % length:
            return f"{minutes // length}-{unit}"
    return ""


def spend_csv(request: GetSpendRequest, spend: GetSpendResponse) -> str:
    """One line per row and none for the total, so that a column can be summed as it is."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    waste_columns = [f"{part}_cost_usd" for part in _WASTE_PARTS]
    keys = keys_of(request)
    key_columns = map(_as_text, keys) if len(keys) > 1 else ["key"]
    writer.writerow([*key_columns, *LEGS, "cost_usd", *waste_columns, "complete", "cost_complete"])
    for row in spend.rows:
        usage = row.usage
        costs = [usage, *(getattr(row.waste, part) for part in _WASTE_PARTS)]
        writer.writerow(
            [
                *map(_as_text, row.keys),
                *(figures.count_of(usage, leg) for leg in LEGS),
                *(_PlainDecimal(part.cost_usd) if part.cost_usd else None for part in costs),
                str(usage.complete).lower(),
                str(usage.cost_complete).lower(),
            ]
        )
    return text.getvalue()


def _as_text(cell: str) -> str:
    """So that no spreadsheet reads it as a formula."""
    cell = one_line(cell)
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell


class _PlainDecimal(Decimal):
    """A number to the csv module, written without an exponent."""

    def __str__(self) -> str:
        return f"{self:f}"


def window_in_words(request: GetSpendRequest) -> str:
    since, until = request.since, request.until
    days = f"{since and f'from {since}'} {until and f'through {until}'}".strip() or "all time"
    if not until and (recent := re.fullmatch(r"(\d+)([dw])", since)):
        unit = "day" if recent[2] == "d" else "week"
        days = f"the last {unit}" if recent[1] == "1" else f"the last {recent[1]} {unit}s"
    where = ", ".join(f"{each.key}={each.value}" for each in request.where)
    return f"{days} ({request.time_zone or 'UTC'}){where and f', where {where}'}"


def spend_table(keys: Sequence[str], spend: GetSpendResponse) -> Table:
    rows = [([key or NO_KEY for key in row.keys], row.usage, row.waste) for row in spend.rows]
    rows.append((["Total", *[""] * (len(keys) - 1)], spend.total, spend.waste))
    headers = [key[:1].upper() + key[1:] for key in keys]
    base = usage_table(f"By {', '.join(keys)}", headers, (row[:2] for row in rows))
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
        range(len(keys), len(base.headers) + 1),
    )


def spend_report(
    request: GetSpendRequest, spend: GetSpendResponse, notes: Sequence[str] = ()
) -> Document:
    keys = keys_of(request)
    return Document(
        f"Spend by {', '.join(keys)}, {window_in_words(request)}",
        [],
        [spend_table(keys, spend), waste_table(spend.total, spend.waste)],
        [*caveats(spend.total, spend.unpriced), figures.LIST_PRICES, *notes],
    )
