"""The notices that wait to be sent, one row for each target.

A run's notice is written before the run's new status, so that a crash between the two cannot lose
it. It is held back until that status is stored, so that it never tells of something that did not
come to pass, or asks a question that cannot be answered yet.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct
from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Double,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    bindparam,
    delete,
    exists,
    func,
    select,
    update,
)

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.targets import Target
from executor_service.lifecycle.run import Run
from executor_service.notices.addresses import has_variables, variables_mark
from executor_service.notices.wording import Notice
from executor_service.store.tables import metadata, runs
from service_kit.database import Database

SERVERS = "servers"
GIVE_UP_SECONDS = 24 * 3600
LONGEST_DELAY_SECONDS = 300
# Longer than any budget's period.
_REMEMBERED_SECONDS = 40 * 24 * 3600

notices = Table(
    "executor_notices",
    metadata,
    Column("id", Text, primary_key=True),
    # A hash of the target.
    Column("target", Text, primary_key=True),
    # These two say who may send it. See `Outbox`.
    Column("senders", Text, nullable=False),
    Column("variables", Text, nullable=False),
    Column("run_id", Text, nullable=False),
    # While it is held back: the invocation that must have ended, and in which status.
    Column("invocation", Integer),
    Column("status", Text),
    Column("created_at", Double, nullable=False),
    Column("tries", Integer, nullable=False),
    # Both are null once it is sent or given up. The row stays, so that it is not sent again.
    Column("due_at", Double),
    Column("letter", LargeBinary),
    Index("executor_notices_due", "senders", "due_at"),
    Index("executor_notices_created", "created_at"),
)
_c = notices.c
_HAS_HAPPENED = _c.invocation.is_(None) | exists().where(
    runs.c.id == _c.run_id, runs.c.invocation == _c.invocation, runs.c.status == _c.status
)
_IS_OPEN = _c.due_at.is_not(None) & _HAS_HAPPENED
_MARKS = select(_c.variables).distinct().where(_c.senders == bindparam("senders"), _IS_OPEN)


class Letter(Struct, frozen=True):
    """All that it takes to send one notice to one target."""

    notice: Notice
    target: Target
    # The project's folder on the executor's machine, if it has one.
    directory: str


class Taken(NamedTuple):
    id: str
    target: str
    tries: int
    letter: Letter


class Outbox:
    """Several kinds of sender can share a database. Each sees only its own notices, since a
    command must run on the machine, and as the user, that ran the run.

    An embedded command also sees only those whose variables it has too, with the same values.
    Its $WEBHOOK may be another project's.
    """

    def __init__(self, database: Database, senders: str) -> None:
        self._database = database
        self._senders = senders

    def add(self, connection: Connection, letters: Sequence[Letter], ended: Run | None) -> None:
        """Held back until the run is stored as `ended`, if that is given."""
        now = self._database.now
        for letter in letters:
            notice, target = letter.notice, letter.target
            values = {
                "senders": self._senders,
                "variables": "" if self._senders == SERVERS else variables_mark(target),
                "run_id": notice.run_id,
                "invocation": ended and ended.invocation,
                "status": ended and ended.status,
                "created_at": now,
                "tries": 0,
                "due_at": now,
                "letter": msgspec.json.encode(letter),
            }
            key = short_hash(target.url, target.command)
            insert = self._database.insert(notices).values(id=notice.id, target=key, **values)
            connection.execute(
                insert.on_conflict_do_update(
                    index_elements=[_c.id, _c.target], set_=values, where=_c.invocation.is_not(None)
                )
            )
        connection.execute(delete(notices).where(_c.created_at < now - _REMEMBERED_SECONDS))

    def release(self, connection: Connection, notice_id: str) -> None:
        """The run's status is stored. From now on its notice goes out even if the run goes on."""
        connection.execute(update(notices).where(_c.id == notice_id).values(invocation=None))

    def variables_shared(self, connection: Connection) -> list[str]:
        """The `variables` of the waiting notices that this process may send."""
        marks = connection.scalars(_MARKS, {"senders": self._senders})
        return sorted(mark for mark in marks if not mark or has_variables(mark))

    def _waiting(self, connection: Connection, busy: Collection[str]) -> ColumnElement[bool]:
        is_ours = _c.variables.in_(self.variables_shared(connection))
        return (_c.senders == self._senders) & _IS_OPEN & is_ours & _c.target.not_in(busy)

    def seconds_until_due(self, connection: Connection, busy: Collection[str] = ()) -> float | None:
        """None if nothing waits, other than for the `busy` targets."""
        if not self.variables_shared(connection):
            return None
        query = select(func.min(_c.due_at) - self._database.now)
        query = query.where(self._waiting(connection, busy))
        seconds: float | None = connection.scalar(query)
        return seconds

    def take(self, connection: Connection, busy: Collection[str], seconds: float) -> Taken | None:
        """The oldest notice that is due. Nobody else takes it for that many seconds."""
        now = self._database.now
        query = (
            select(_c.id, _c.target, _c.tries, _c.letter)
            .where(self._waiting(connection, busy), _c.due_at <= now)
            .order_by(_c.created_at, _c.due_at)
            .limit(1)
            .with_for_update(skip_locked=True, of=notices)
        )
        if not (row := connection.execute(query).first()):
            return None
        taken = Taken(
            row.id, row.target, row.tries + 1, msgspec.json.decode(row.letter, type=Letter)
        )
        change = update(notices).values(invocation=None, tries=taken.tries, due_at=now + seconds)
        connection.execute(change.where(_row_of(taken)))
        return taken

    def close(self, connection: Connection, taken: Taken) -> None:
        connection.execute(update(notices).where(_row_of(taken)).values(due_at=None, letter=None))

    def postpone(self, connection: Connection, taken: Taken) -> bool:
        """False if it has been tried for too long, and is given up instead."""
        now, delay = self._database.now, min(2**taken.tries, LONGEST_DELAY_SECONDS)
        may_go_on = _c.due_at.is_not(None) & (_c.created_at > now - GIVE_UP_SECONDS)
        change = update(notices).where(_row_of(taken), may_go_on).values(due_at=now + delay)
        if connection.execute(change).rowcount:
            return True
        self.close(connection, taken)
        return False


def _row_of(taken: Taken) -> ColumnElement[bool]:
    return (_c.id == taken.id) & (_c.target == taken.target)
