"""Corrections of past costs."""

from collections.abc import Sequence
from decimal import Decimal

from runtally.reports import figures
from runtally.reports.run_json import Json, time_json
from runtally.reports.tables import NO_KEY, Table
from runtally_api.accounting.v1.spend_pb2 import Repricing


def repricings_table(repricings: Sequence[Repricing]) -> Table:
    rows = [
        [
            f"{repricing.time.ToDatetime():%Y-%m-%d %H:%M}",
            change.model or NO_KEY,
            f"{change.reports:,}",
            _cost(change.old_cost_usd, change.old_cost_complete),
            _cost(change.new_cost_usd, change.new_cost_complete),
            change.price,
            repricing.request.reason,
        ]
        for repricing in repricings
        for change in repricing.changes
    ]
    headers = ["Time (UTC)", "Model", "Reports", "Before", "After", "Price", "Reason"]
    return Table("Repricings", headers, rows, range(2, 5))


def repricing_json(repricing: Repricing) -> Json:
    request = repricing.request
    return {
        "time": time_json(repricing.time),
        "since": request.since or None,
        "until": request.until or None,
        "time_zone": request.time_zone or "UTC",
        "model": request.model or None,
        "reason": request.reason or None,
        "dry_run": request.dry_run,
        "changes": [
            {
                "model": change.model,
                "reports": change.reports,
                "old_cost_usd": change.old_cost_usd or None,
                "new_cost_usd": change.new_cost_usd or None,
                "old_cost_complete": change.old_cost_complete,
                "new_cost_complete": change.new_cost_complete,
                "price": change.price or None,
            }
            for change in repricing.changes
        ],
    }


def _cost(amount: str, exact: bool) -> str:
    return figures.dollars(Decimal(amount), exact=exact) if amount else "no price"
