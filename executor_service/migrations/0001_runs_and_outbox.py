"""Runs, their files, leases, the outbox and kept sessions."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    run_id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.create_table(
        "executor_runs",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", run_id, nullable=False),
        *[
            sa.Column(name, sa.Text, nullable=False)
            for name in ("root_id", "workflow", "files_digest", "status")
        ],
        *[sa.Column(name, sa.Text, nullable=False) for name in ("request", "course", "ending")],
        *[sa.Column(name, sa.Text) for name in ("parent_id", "idempotency_key", "holder", "place")],
        sa.Column("invocation", sa.Integer, nullable=False),
        sa.Column("totals", sa.LargeBinary),
        *[sa.Column(name, sa.Double, nullable=False) for name in ("created_at", "updated_at")],
        *[
            sa.Column(name, sa.Boolean, nullable=False)
            for name in ("cancel_requested", "pruned", "cleaned")
        ],
    )
    for name, columns, unique in (
        ("id", ["id"], True),
        ("idempotency_key", ["idempotency_key"], True),
        ("parent", ["parent_id", "number"], False),
        ("status", ["status", "number"], False),
    ):
        op.create_index(f"executor_runs_{name}", "executor_runs", columns, unique=unique)
    _create("files", {"digest": sa.Text}, {"content": sa.LargeBinary})
    _create("leases", {"holder": sa.Text}, {"expires_at": sa.Double})
    _create("sessions", {"key": sa.Text}, {"session_id": sa.Text})
    invocation: _Columns = {"run_id": sa.Text, "invocation": sa.Integer}
    _create(
        "outbox",
        invocation | {"last_sequence": sa.Integer},
        {"written_at": sa.Double, "events": sa.LargeBinary},
        with_rowid=False,
    )
    _create("shipped", invocation, {"last_sequence": sa.Integer}, with_rowid=False)
    _create(
        "set_aside",
        invocation | {"sequence": sa.Integer},
        {"reason": sa.Text, "event": sa.LargeBinary},
    )


_Columns = dict[str, type]


def _create(name: str, key: _Columns, others: _Columns, with_rowid: bool = True) -> None:
    op.create_table(
        f"executor_{name}",
        *[sa.Column(column, kind, primary_key=True) for column, kind in key.items()],
        *[sa.Column(column, kind, nullable=False) for column, kind in others.items()],
        sqlite_with_rowid=with_rowid,
    )
