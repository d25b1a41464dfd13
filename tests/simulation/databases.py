"""Databases in memory. They behave like a server: work takes a while, and may fail or overtake."""

import sqlite3
from functools import cache

from sqlalchemy import Connection, StaticPool, create_engine

from service_kit.errors import Unavailable
from tests.simulation.scheduler import settle

_JULIAN_DAY_OF_1970 = 2440587.5


class _Rows(list):
    """The part of SQLAlchemy's result that is used after plain SQL."""

    returns_rows = True

    def all(self):
        return self

    def scalar(self):
        return self[0][0] if self else None


class _QuickConnection(Connection):
    """Hands plain SQL straight to SQLite, whose own work costs less than SQLAlchemy's around it."""

    def exec_driver_sql(self, statement, parameters=()):
        return _Rows(self.connection.dbapi_connection.execute(statement, parameters))


def _julian_day(_now):
    world = MemoryDatabase.world_in_use
    return (world.now + world.wall_offset) / 86400 + _JULIAN_DAY_OF_1970


@cache
def _connect(name):
    """One connection and schema serve all seeds, so SQLite keeps its compiled statements."""
    raw = sqlite3.connect(":memory:", isolation_level=None, cached_statements=1000)
    raw.execute("PRAGMA temp_store = MEMORY")
    raw.create_function("julianday", 1, _julian_day)
    return raw, create_engine("sqlite://", creator=lambda: raw, poolclass=StaticPool)


class MemoryDatabase:
    # Whose clock SQL reads.
    world_in_use = None

    def __init__(self, world, name, contents=None):
        self.name = name
        self.url = f"sqlite:////simulated/{name}"
        # The processes that cannot reach it.
        self.cut_off = []
        self._world = MemoryDatabase.world_in_use = world
        self._restores = 0
        self._raw, engine = _connect(name)
        # The migrations that fill an empty database need all of SQLAlchemy.
        self._connection = (_QuickConnection if contents else Connection)(engine)
        self.restore(contents or {})

    def close(self):
        self._connection.close()

    def back_up(self):
        """The rows of each table."""
        tables = self._raw.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {name: self._raw.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables}

    def restore(self, copy):
        self._restores += 1
        # SQLite changes its table of sequences when others get rows, so that one comes last.
        for table in sorted(copy, key="sqlite_sequence".__eq__):
            self._raw.execute(f"DELETE FROM {table}")
            for row in copy[table]:
                self._raw.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)

    def submit(self, work, name, writes):
        """The work is done even if its caller has crashed or left by then."""
        world, process, restores = self._world, self._world.process, self._restores
        answer = process.create_future()

        def transact():
            if (
                process in self.cut_off
                or restores != self._restores
                or world.strikes("failed transaction", name)
            ):
                outcome = Unavailable("the database failed")
            else:
                outcome = self._transact(work)
                if writes:
                    world.commits += 1
                    world.note(f"{process.name} wrote to {self.name}: {name}")
                    if world.strikes("lost answer to a commit", name):
                        outcome = Unavailable("the database did not answer")
            world.after(self._delay(), settle, answer, outcome)

        world.after(self._delay(), transact)
        return answer

    def _delay(self):
        slow = self._world.strikes("slow transaction")
        return self._world.random.uniform(0, 0.2 if slow else 0.002)

    def _transact(self, work):
        try:
            with self._raw:
                self._raw.execute("BEGIN")
                return work(self._connection)
        except Exception as error:
            return error
