"""Adds what counts a response once, and spend that can be split by several keys.

The old spend table cannot be converted. Every run is put on the backlog, and the service builds its
nodes and sums again from its events before it answers anything.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

TEXT, INTEGER, BYTES = sa.Text, sa.BigInteger, sa.LargeBinary


def _create(name: str, key: dict[str, Any], required: dict[str, Any], **options: Any) -> None:
    op.create_table(
        f"accounting_{name}",
        *(sa.Column(n, kind, primary_key=True, autoincrement=False) for n, kind in key.items()),
        *(sa.Column(n, kind, nullable=False) for n, kind in required.items()),
        **options,
    )


def upgrade() -> None:
    op.drop_table("accounting_spend")
    key: dict[str, Any] = {"split": INTEGER, "span": INTEGER, "start": INTEGER, "run_id": TEXT}
    key |= {"origin": INTEGER, "model": INTEGER, "name": TEXT, "fate": INTEGER, "limb": INTEGER}
    figures = (
        "reports priced input output cost_nanos short unpriced roughly_priced cache_read "
        "cache_read_reports cache_write cache_write_reports reasoning reasoning_reports cost_attos"
    )
    _create("spend", key, dict.fromkeys(figures.split(), INTEGER), sqlite_with_rowid=False)
    _create("traits", {"id": INTEGER, "key": TEXT}, {"value": TEXT}, sqlite_with_rowid=False)
    op.create_index("accounting_traits_by_value", "accounting_traits", ["key", "value"])
    node = {"run_id": TEXT, "node_id": TEXT, "iteration": TEXT}
    _create("mentions", {"name": INTEGER, **node, "attempt": INTEGER}, {}, sqlite_with_rowid=False)
    _create("limits", {"digest": INTEGER}, {"time": INTEGER, "body": BYTES})
    _create("voidings", {"time": INTEGER, "id": TEXT}, {"body": BYTES})
    action = {"body": BYTES, "user_name": TEXT, "run_id": TEXT}
    _create("actions", {"time": INTEGER, "id": TEXT}, action)
    _create("rebuilds", {"number": INTEGER}, {"time": INTEGER})
    _create("backlog", {"run_id": TEXT}, {})
    for name in ("source", "workflow", "status", "team"):
        op.add_column("accounting_runs", sa.Column(name, TEXT))
    # Emptied first, or SQLite would rewrite every row.
    op.execute("DELETE FROM accounting_nodes")
    op.drop_column("accounting_nodes", "record")
    op.execute("INSERT INTO accounting_backlog SELECT run_id FROM accounting_runs")
