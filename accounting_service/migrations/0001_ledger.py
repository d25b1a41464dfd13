"""Creates the ledger."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TEXT, INTEGER, BYTES = sa.Text, sa.BigInteger, sa.LargeBinary


def _create(
    name: str,
    key: dict[str, Any],
    required: dict[str, Any],
    optional: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    op.create_table(
        f"accounting_{name}",
        *(sa.Column(n, kind, primary_key=True, autoincrement=False) for n, kind in key.items()),
        *(sa.Column(n, kind) for n, kind in (optional or {}).items()),
        *(sa.Column(n, kind, nullable=False) for n, kind in required.items()),
        **options,
    )


def upgrade() -> None:
    node = {"run_id": TEXT, "node_id": TEXT, "iteration": TEXT}
    _create(
        "events",
        {"run_id": TEXT, "invocation": INTEGER, "page": INTEGER, "first_sequence": INTEGER},
        {"last_sequence": INTEGER, "reports": BYTES, "pack": BYTES},
        {"node_id": TEXT},
    )
    _create(
        "runs", {"run_id": TEXT}, {"started_at": INTEGER, "state": BYTES}, {"parent_run_id": TEXT}
    )
    op.create_index("accounting_runs_by_parent", "accounting_runs", ["parent_run_id"])
    op.create_index("accounting_runs_by_start", "accounting_runs", ["started_at", "run_id"])
    _create("trees", {"run_id": TEXT}, {"below": BYTES})
    _create(
        "nodes",
        {**node, "page": INTEGER},
        {"first_start": BYTES, "last_start": BYTES, "state": BYTES},
        {"record": BYTES},
    )
    _create("responses", {**node, "response": TEXT}, {"report": BYTES})
    figures = (
        "reports priced input output cost_nanos short unpriced roughly_priced cache_read "
        "cache_read_reports cache_write cache_write_reports reasoning reasoning_reports cost_attos"
    )
    period = {"dimension": TEXT, "span": INTEGER, "start": INTEGER}
    _create(
        "spend",
        {**period, "name": TEXT, "fate": INTEGER, "limb": INTEGER},
        dict.fromkeys(figures.split(), INTEGER),
        sqlite_with_rowid=False,
    )
    _create(
        "budgets",
        {"label_key": TEXT, "label_value": TEXT, "period": TEXT},
        {"time_zone": TEXT},
        {"max_cost_usd": TEXT, "max_tokens": INTEGER},
    )
    _create(
        "reservations",
        {"scope": INTEGER, **node, "invocation": INTEGER, "attempt": INTEGER},
        {"amount_usd": TEXT, "made_at": INTEGER},
    )
    op.create_index("accounting_reservations_by_age", "accounting_reservations", ["made_at"])
    _create("repricings", {"time": INTEGER, "id": TEXT}, {"body": BYTES})
