"""The tables. Events are the truth; runs, nodes and all sums follow from them.

The ledger's own values, such as a Run or a Node, are stored as store.encoding writes them.
"""

from typing import Any

from sqlalchemy import BigInteger, Column, Index, LargeBinary, MetaData, Table, Text

metadata = MetaData()


def _key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


EVENTS_PER_PAGE = 32

# Each row is a pack: consecutive events of one page.
events = Table(
    "accounting_events",
    metadata,
    _key("run_id"),
    _key("invocation", BigInteger),
    # A sequence divided by EVENTS_PER_PAGE, so that an event's pack is one of a few.
    _key("page", BigInteger),
    _key("first_sequence", BigInteger),
    _required("last_sequence", BigInteger),
    # Set if the event is alone, as every large one is, so that other nodes need not read it.
    Column("node_id", Text),
    # For each event, a list of ledger.reports.Report.
    _required("reports", LargeBinary),
    # MessagePack: a list of store.events.StoredEvent.
    _required("pack", LargeBinary),
)

runs = Table(
    "accounting_runs",
    metadata,
    _key("run_id"),
    Column("parent_run_id", Text),
    _required("started_at", BigInteger),
    # A ledger.runs.Run.
    _required("state", LargeBinary),
    # Copied from the state, so that a search need not decode it.
    Column("source", Text),
    Column("workflow", Text),
    Column("status", Text),
    Column("team", Text),
    Index("accounting_runs_by_parent", "parent_run_id"),
    Index("accounting_runs_by_start", "started_at", "run_id"),
)

# For each run that has had sub-runs, what all its descendants have spent.
trees = Table(
    "accounting_trees",
    metadata,
    _key("run_id"),
    # A ledger.runs.Spent.
    _required("below", LargeBinary),
)

nodes = Table(
    "accounting_nodes",
    metadata,
    _key("run_id"),
    _key("node_id"),
    _key("iteration"),
    # 0 holds the current attempts. A node with many has its old ones on further pages.
    _key("page", BigInteger),
    # The ledger.nodes.start_order of the page's earliest and latest attempts.
    _required("first_start", LargeBinary),
    _required("last_start", LargeBinary),
    # A ledger.nodes.Node.
    _required("state", LargeBinary),
)

# The single responses of attempts that have too many to rewrite with each event.
responses = Table(
    "accounting_responses",
    metadata,
    _key("run_id"),
    _key("node_id"),
    _key("iteration"),
    # A digest of the attempt and the response's id.
    _key("response"),
    _required("report", LargeBinary),
)

# The fields of ledger.sums.Sum, with its cost in two parts.
SPEND_FIGURES = (
    "reports",
    "priced",
    "input",
    "output",
    "cost_nanos",
    "short",
    "unpriced",
    "roughly_priced",
    "cache_read",
    "cache_read_reports",
    "cache_write",
    "cache_write_reports",
    "reasoning",
    "reasoning_reports",
    "cost_attos",
)

# The rows of ledger.postings, by UTC day and again by quarter of an hour.
spend = Table(
    "accounting_spend",
    metadata,
    _key("split", BigInteger),
    # The period's length and its start since 1970, in quarters of an hour.
    _key("span", BigInteger),
    _key("start", BigInteger),
    # Empty in the splits that have no run. It comes early, so that a run's rows share a disk page.
    _key("run_id"),
    # Ids in `traits`.
    _key("origin", BigInteger),
    _key("model", BigInteger),
    # The node or the session, in the splits that have one.
    _key("name"),
    _key("fate", BigInteger),
    # The row's figures count times store.spend.LIMB to this power, so that no sum overflows.
    _key("limb", BigInteger),
    *(_required(figure, BigInteger) for figure in SPEND_FIGURES),
    sqlite_with_rowid=False,
)

# What an id in `spend` stands for, such as a workflow, a user and some labels.
traits = Table(
    "accounting_traits",
    metadata,
    _key("id", BigInteger),
    _key("key"),
    _required("value", Text),
    Index("accounting_traits_by_value", "key", "value"),
    sqlite_with_rowid=False,
)

# See store.mentions.
mentions = Table(
    "accounting_mentions",
    metadata,
    _key("name", BigInteger),
    _key("run_id"),
    _key("node_id"),
    _key("iteration"),
    _key("attempt", BigInteger),
    sqlite_with_rowid=False,
)

limits = Table(
    "accounting_limits",
    metadata,
    # Of the source, the user and the limit's name.
    _key("digest", BigInteger),
    _required("time", BigInteger),
    # The SubscriptionLimit message.
    _required("body", LargeBinary),
)

budgets = Table(
    "accounting_budgets",
    metadata,
    _key("label_key"),
    _key("label_value"),
    _key("period"),
    _required("time_zone", Text),
    Column("max_cost_usd", Text),
    Column("max_tokens", BigInteger),
)

reservations = Table(
    "accounting_reservations",
    metadata,
    # A digest of the run or label whose budget it is held against.
    _key("scope", BigInteger),
    _key("run_id"),
    _key("node_id"),
    _key("iteration"),
    _key("invocation", BigInteger),
    _key("attempt", BigInteger),
    _required("amount_usd", Text),
    _required("made_at", BigInteger),
    Index("accounting_reservations_by_age", "made_at"),
)


def _records(name: str, *more: Column[Any]) -> Table:
    """Each row's body is the message that records one."""
    columns = (_key("time", BigInteger), _key("id"), _required("body", LargeBinary))
    return Table(name, metadata, *columns, *more)


repricings = _records("accounting_repricings")
voidings = _records("accounting_voidings")
actions = _records("accounting_actions", _required("user_name", Text), _required("run_id", Text))

# Each time that the spend table was put right.
rebuilds = Table(
    "accounting_rebuilds", metadata, _key("number", BigInteger), _required("time", BigInteger)
)

# Runs that a migration has left to be built again, and that have nothing in `spend` until then.
backlog = Table("accounting_backlog", metadata, _key("run_id"))
