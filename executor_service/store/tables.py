"""The executor's tables. Changing one takes a revision in `migrations`."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData()
_EMPTY = text("''")
_WAITS = text("wake_at IS NOT NULL")
_serial = BigInteger().with_variant(Integer, "sqlite")

# Between `number` and `pruned` are the fields of `Run`, under their keys; nested values are JSON.
runs = Table(
    "executor_runs",
    metadata,
    Column("number", _serial, primary_key=True),
    Column("id", Text().with_variant(Text(collation="C"), "postgresql"), nullable=False),
    Column("root_id", Text, nullable=False),
    Column("parent_id", Text),
    Column("idempotency_key", Text),
    Column("workflow", Text, nullable=False),
    Column("files_digest", Text, nullable=False),
    Column("owner", Text, nullable=False, server_default=_EMPTY),
    Column("project", Text, nullable=False, server_default=_EMPTY),
    Column("caller_key", Text, nullable=False, server_default=_EMPTY),
    Column("team", Text, nullable=False, server_default=_EMPTY),
    Column("status", Text, nullable=False),
    Column("invocation", Integer, nullable=False),
    Column("holder", Text),
    Column("cancel_requested", Boolean, nullable=False),
    Column("request", Text, nullable=False),
    Column("place", Text, key="workspace"),
    Column("course", Text, key="resume_state", nullable=False),
    Column("ending", Text, nullable=False),
    Column("answers", Text, nullable=False, server_default="[]"),
    Column("totals", LargeBinary),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("queued_at", Double, nullable=False, server_default="0"),
    Column("wake_at", Double),
    Column("signalled_at", Double),
    Column("pruned", Boolean, nullable=False),
    Column("cleaned", Boolean, nullable=False),
    Column("search_text", Text, nullable=False, server_default=_EMPTY),
    Index("executor_runs_id", "id", unique=True),
    Index("executor_runs_idempotency_key", "idempotency_key", unique=True),
    Index("executor_runs_parent", "parent_id", "number"),
    Index("executor_runs_project", "project", "number"),
    Index("executor_runs_wake", "wake_at"),
    Index("executor_runs_signalled", "signalled_at", sqlite_where=_WAITS, postgresql_where=_WAITS),
    Index("executor_runs_status", "status", "number"),
    Index("executor_runs_updated", "updated_at"),
)

# See store.actions.
actions = Table(
    "executor_actions",
    metadata,
    Column("number", _serial, primary_key=True),
    Column("time", Double, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("kind", "user", "team", "run_id", "detail")),
    Index("executor_actions_run", "run_id"),
)

# The copies of workflow files that runs execute, as a JSON object of text by path.
files = Table(
    "executor_files",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# An executor's lease covers every run that names it as holder.
leases = Table(
    "executor_leases",
    metadata,
    Column("holder", Text, primary_key=True),
    Column("expires_at", Double, nullable=False),
)

# Events that accounting has not acknowledged. `events` is a serialised RecordEventsRequest.
outbox = Table(
    "executor_outbox",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("invocation", Integer, primary_key=True),
    Column("last_sequence", Integer, primary_key=True),
    Column("written_at", Double, nullable=False),
    Column("events", LargeBinary, nullable=False),
    sqlite_with_rowid=False,
)

# How far each invocation's events have left the outbox.
shipped = Table(
    "executor_shipped",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("invocation", Integer, primary_key=True),
    Column("last_sequence", Integer, nullable=False),
    # When that event was written.
    Column("written_at", Double),
    sqlite_with_rowid=False,
)

# The events that accounting acknowledged last. One that it no longer has shows a restored backup.
receipts = Table(
    "executor_receipts",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("invocation", Integer, primary_key=True),
    Column("sequence", Integer, primary_key=True),
    Column("acknowledged_at", Double, nullable=False),
    sqlite_with_rowid=False,
)

# Events that accounting refused. `event` is a serialised Event.
set_aside = Table(
    "executor_set_aside",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("invocation", Integer, primary_key=True),
    Column("sequence", Integer, primary_key=True),
    Column("reason", Text, nullable=False),
    Column("event", LargeBinary, nullable=False),
)

# Provider sessions that outlive their run (`persist_session`).
sessions = Table(
    "executor_sessions",
    metadata,
    Column("key", Text, primary_key=True),
    Column("session_id", Text, nullable=False),
)

# A row for each time that a `wait` node has waited for an event, by top-level run.
signals = Table(
    "executor_signals",
    metadata,
    Column("root_id", Text, primary_key=True),
    Column("wait", Text, primary_key=True),
    Column("event", Text, nullable=False),
    Column("deadline", Double, nullable=False),
    Column("payload", Text),
    Column("signalled_at", Double),
)
