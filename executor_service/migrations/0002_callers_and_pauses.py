"""Callers, answers, typed pauses and receipts. It only adds, so the version before can run on."""

import json
from hashlib import blake2b

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_RUNS = "executor_runs"
# The version before told why a run was paused only in its error.
_WORDS_OF_UNCERTAINTY = ("work in flight", "accounting lacks")


def upgrade() -> None:
    for name in ("owner", "project", "caller_key", "team", "search_text"):
        op.add_column(_RUNS, sa.Column(name, sa.Text, nullable=False, server_default=""))
    op.add_column(_RUNS, sa.Column("answers", sa.Text, nullable=False, server_default="[]"))
    op.add_column(_RUNS, sa.Column("queued_at", sa.Double, nullable=False, server_default="0"))
    op.create_index("executor_runs_project", _RUNS, ["project", "number"])
    op.create_index("executor_runs_updated", _RUNS, ["updated_at"])
    op.add_column("executor_shipped", sa.Column("written_at", sa.Double))
    op.create_table(
        "executor_receipts",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("invocation", sa.Integer, primary_key=True),
        sa.Column("sequence", sa.Integer, primary_key=True),
        sa.Column("acknowledged_at", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    for column in ("wake_at", "signalled_at"):
        op.add_column(_RUNS, sa.Column(column, sa.Double))
    op.create_index("executor_runs_wake", _RUNS, ["wake_at"])
    waits = sa.text("wake_at IS NOT NULL")
    op.create_index(
        "executor_runs_signalled",
        _RUNS,
        ["signalled_at"],
        sqlite_where=waits,
        postgresql_where=waits,
    )
    op.create_table(
        "executor_signals",
        sa.Column("root_id", sa.Text, primary_key=True),
        sa.Column("wait", sa.Text, primary_key=True),
        sa.Column("event", sa.Text, nullable=False),
        sa.Column("deadline", sa.Double, nullable=False),
        sa.Column("payload", sa.Text),
        sa.Column("signalled_at", sa.Double),
    )
    op.create_table(
        "executor_notices",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("target", sa.Text, primary_key=True),
        sa.Column("senders", sa.Text, nullable=False),
        sa.Column("variables", sa.Text, nullable=False),
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("invocation", sa.Integer),
        sa.Column("status", sa.Text),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("due_at", sa.Double),
        sa.Column("letter", sa.LargeBinary),
    )
    op.create_index("executor_notices_due", "executor_notices", ["senders", "due_at"])
    op.create_index("executor_notices_created", "executor_notices", ["created_at"])
    texts = ("kind", "user", "team", "run_id", "detail")
    op.create_table(
        "executor_actions",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("time", sa.Double, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
    )
    op.create_index("executor_actions_run", "executor_actions", ["run_id"])
    _fill_in_runs()


def _fill_in_runs() -> None:
    names = ("number", "workflow", "status", "updated_at", "request", "course", "ending")
    runs = sa.table(_RUNS, *map(sa.column, (*names, "project", "queued_at", "search_text")))
    connection, after = op.get_bind(), 0
    page = sa.select(*[runs.c[name] for name in names]).order_by(runs.c.number).limit(1000)
    update = runs.update().where(runs.c.number == sa.bindparam("run_number"))
    while rows := connection.execute(page.where(runs.c.number > after)).all():
        connection.execute(update, [_filled_in(*row) for row in rows])
        after = rows[-1].number
    # A sub-run's own directory is its parent's workspace.
    op.execute(
        f"UPDATE {_RUNS} SET project = top.project FROM {_RUNS} AS top "
        f"WHERE top.id = {_RUNS}.root_id AND {_RUNS}.parent_id IS NOT NULL"
    )


def _filled_in(
    number: int,
    workflow: str,
    status: str,
    updated_at: float,
    request: str,
    course: str,
    ending: str,
) -> dict[str, object]:
    asked, state, end = json.loads(request), json.loads(course), json.loads(ending)
    labels = [f"{key}={value}" for key, value in asked.get("labels", {}).items()]
    words = [workflow, *labels, asked.get("message", ""), *asked.get("inputs", {}).values()]
    if gate := end.get("gate"):
        gate["id"] = blake2b(json.dumps(gate).encode(), digest_size=6).hexdigest()
        end["pause"], state["last_gate_id"] = "gate", gate["id"]
    elif status == "paused":
        is_uncertain = any(each in end.get("error", "") for each in _WORDS_OF_UNCERTAINTY)
        end["pause"] = "uncertain" if is_uncertain else "interrupted"
    # A run that has gone on at least once may have asked a question before.
    state["questions"] = bool(gate) + bool(state.get("recovery", {}).get("refreshed_in"))
    return {
        "run_number": number,
        "project": asked.get("workspace", {}).get("directory", ""),
        "search_text": " ".join(map(str, words))[:1000].casefold().replace("\0", " "),
        "queued_at": updated_at,
        "course": json.dumps(state),
        "ending": json.dumps(end),
    }
