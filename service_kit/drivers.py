"""What differs between SQLite and PostgreSQL: connecting, beginning, the clock and the errors.

Connections are in autocommit mode, so a transaction starts with what `begin` returns.
"""

import random
import re
import sqlite3
import time
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from sqlalchemy import URL, Connection, make_url
from sqlalchemy.exc import ArgumentError

from service_kit.environment import hide, redact
from service_kit.errors import FailedPrecondition, InvalidArgument, RuntallyError, Unavailable
from service_kit.extras import install_command
from service_kit.home import create_private_file, typed_path

BUSY_SECONDS = 30
_LOCK_WAIT_SECONDS = 2
_URL_FORMS = "write sqlite:///PATH, or postgresql:// and then USER:PASSWORD@HOST/NAME"
_SEVERAL_HOSTS = re.compile(
    r"(?P<before>[^/]*//([^/]*@)?)(?P<hosts>[^/@]*,[^/@]*)(?P<after>/[^@]*)"
)
_APPLICATION_ID = int.from_bytes(b"rtly")
_NO_ROOM_TO_SHARE = {sqlite3.SQLITE_IOERR_SHMOPEN, sqlite3.SQLITE_IOERR_SHMSIZE}

# A client that froze in the middle of sending or receiving a statement is not idle, so no timeout
# of the server ends its transaction.
_END_FROZEN_SESSIONS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user
        AND application_name = current_setting('application_name')
        AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite')
        AND state_change < clock_timestamp() - make_interval(secs => %s)
"""


def driver_for(
    text: str, frozen_seconds: float, *, writes: bool = True
) -> "SqliteDriver | PostgresDriver":
    try:
        url = _parsed(text.strip())
    except (ArgumentError, ValueError):
        # The URL is not quoted, since it may hold a password.
        raise InvalidArgument(f"the database URL is malformed; {_URL_FORMS}") from None
    backend = url.get_backend_name()
    if backend == "sqlite":
        return SqliteDriver(url)
    if backend in {"postgres", "postgresql"}:
        return PostgresDriver(url, frozen_seconds, writes)
    raise InvalidArgument(f"{backend} databases are not supported; {_URL_FORMS}")


def _parsed(text: str) -> URL:
    """libpq takes `HOST:PORT,HOST:PORT`, which SQLAlchemy reads only as parameters."""
    if not (several := _SEVERAL_HOSTS.fullmatch(text)):
        return make_url(text)
    hosts = [urlsplit(f"//{each}") for each in several["hosts"].split(",")]
    names = ",".join(each.hostname or "" for each in hosts)
    ports = ",".join(str(each.port or "") for each in hosts)
    url = make_url(several["before"] + several["after"])
    return url.update_query_dict({"host": names, "port": ports})


class ExclusiveConnection(sqlite3.Connection):
    """It keeps all others out of the database, so close it after each transaction."""


class SqliteDriver:
    failovers = 0
    now = "((julianday('now') - 2440587.5) * 86400.0)"

    def __init__(self, url: URL) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise FailedPrecondition(
                f"this Python has SQLite {sqlite3.sqlite_version}, and runtally needs 3.35; "
                "use a newer Python build, or PostgreSQL"
            )
        if url.host or not url.database or url.database == ":memory:":
            raise InvalidArgument("a SQLite URL names a file, as in sqlite:////var/lib/runtally.db")
        self.path = typed_path(url.database, "the database")
        self.url = URL.create("sqlite", database=str(self.path))

    def begin(self, *, write: bool) -> str:
        return "BEGIN IMMEDIATE" if write else "BEGIN"

    def connect(self) -> sqlite3.Connection:
        """A connection in WAL mode that syncs each commit, and waits for locks.

        On a full disk there may be no room for the file through which connections share the log.
        The result is then an ExclusiveConnection, which needs none.
        """
        kind, deadline = sqlite3.Connection, time.monotonic() + BUSY_SECONDS
        while True:
            try:
                return self._open(kind, BUSY_SECONDS)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode in _NO_ROOM_TO_SHARE and kind is not ExclusiveConnection:
                    kind = ExclusiveConnection
                    continue
                # Entering WAL mode or exclusive mode does not wait for locks.
                is_busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not is_busy or time.monotonic() > deadline:
                    raise
                time.sleep(random.uniform(0.001, 0.01))

    def connect_without_waiting(self) -> sqlite3.Connection:
        """A connection that fails at once on a lock, for many small commits."""
        connection = self._open(sqlite3.Connection, 0)
        # Each command starts a new log, and a commit that lengthens it takes twice as long.
        connection.execute("PRAGMA wal_autocheckpoint = 256")
        return connection

    def _open(self, kind: type[sqlite3.Connection], busy_seconds: float) -> sqlite3.Connection:
        # SQLite gives its other files the permissions of this one.
        create_private_file(self.path)
        connection = sqlite3.connect(
            self.path,
            timeout=0 if kind is ExclusiveConnection else busy_seconds,
            isolation_level=None,
            check_same_thread=False,
            factory=kind,
        )
        try:
            if kind is ExclusiveConnection:
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._claim(connection)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            # On macOS an ordinary fsync leaves the data in the drive's cache.
            connection.execute("PRAGMA fullfsync = ON")
            # Some builds write zeros over what is deleted, which takes as much room in the log.
            connection.execute("PRAGMA secure_delete = FAST")
        except BaseException:
            connection.close()
            raise
        return connection

    def _claim(self, connection: sqlite3.Connection) -> None:
        # A database restored from a text dump has lost its id, but has a version table.
        application, tables, version_tables = connection.execute(
            "SELECT (SELECT * FROM pragma_application_id), count(*),"
            " total(name GLOB '*_schema_version') FROM sqlite_master"
        ).fetchone()
        if application == _APPLICATION_ID:
            return
        if tables and not version_tables:
            raise FailedPrecondition(f"{self.path} is another program's database; name a new file")
        # For service_kit.shrinking. It takes effect only before anything else is written.
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")

    def explain(self, error: BaseException | None) -> RuntallyError | None:
        """What a driver's error means for the user, or None if it is a bug of ours."""
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL:
            return Unavailable(f"the disk that holds {self.path} is full; free some space")
        if code == sqlite3.SQLITE_IOERR:
            return Unavailable(f"cannot read or write {self.path}; its disk may be full")
        if code in {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL}:
            return Unavailable(f"{self.path} is locked by another process")
        if code in {sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT}:
            return FailedPrecondition(
                f"{self.path} is damaged or is not a database; restore a backup, or name a new file"
            )
        if code in {sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM}:
            return FailedPrecondition(f"cannot open {self.path} for writing: {error}")
        return None


class PostgresDriver:
    now = "extract(epoch from clock_timestamp())::float8"

    def __init__(self, url: URL, frozen_seconds: float, writes: bool) -> None:
        if not find_spec("psycopg"):
            raise FailedPrecondition(
                f"PostgreSQL needs the postgres extra; run `{install_command('postgres')}`"
            )
        if "@" in (url.host or ""):  # Errors would quote this host, which is half a password.
            raise InvalidArgument("write an @ in the database password as %40")
        self.url = url.set(drivername="postgresql+psycopg")
        _, from_url = self.url.get_dialect()().create_connect_args(self.url)
        hide(str(from_url.get("password", "")))
        # A dead network shows within 15 s.
        self._connect_arguments: dict[str, Any] = {
            "application_name": "runtally",
            "client_encoding": "utf8",
            "connect_timeout": 5,
            "keepalives_idle": 5,
            "keepalives_interval": 2,
            "keepalives_count": 5,
            "tcp_user_timeout": 15_000,
            "target_session_attrs": "read-write" if writes else "any",
            **from_url,
            "autocommit": True,
        }
        self._frozen_seconds = frozen_seconds
        self._timeouts = [
            f"idle_in_transaction_session_timeout = {int(frozen_seconds * 1000)}",
            f"lock_timeout = {_LOCK_WAIT_SECONDS * 1000}",
        ]
        # Behind a pooler such as PgBouncer, each transaction may get another session. Nothing is
        # then prepared, and settings last for one transaction. Known once there is a connection.
        self.is_pooled = False
        # Raised when the server turns out to be read-only, so that all connections are replaced.
        self.failovers = 0

    def begin(self, *, write: bool) -> str:
        level = "READ COMMITTED" if write else "REPEATABLE READ READ ONLY"
        settings = [f"SET LOCAL {each}" for each in self._timeouts] if self.is_pooled else []
        return ";".join([f"BEGIN ISOLATION LEVEL {level}", *settings])

    def connect(self) -> Any:
        import psycopg

        try:
            connection = psycopg.connect(**self._connect_arguments)
        except psycopg.ProgrammingError as error:
            raise InvalidArgument(f"the database URL has an {first_line(error)}") from None
        session = connection.execute("SELECT pg_backend_pid()").fetchone()
        if setup := self._session_setup(connection, session):
            connection.execute(setup)
        return connection

    async def connect_async(self, more_setup: str) -> Any:
        import psycopg

        connection = await psycopg.AsyncConnection.connect(**self._connect_arguments)
        session = await (await connection.execute("SELECT pg_backend_pid()")).fetchone()
        if setup := self._session_setup(connection, session):
            await connection.execute(f"{setup}; {more_setup}")
        return connection

    def _session_setup(self, connection: Any, session: object) -> str:
        # A pooler greets its clients with a process id that it has made up.
        self.is_pooled = session != (connection.info.backend_pid,)
        if self.is_pooled:
            connection.prepare_threshold = None
            return ""
        return (
            "".join(f"SET {each};" for each in self._timeouts)
            + "SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2;"
            "SET tcp_keepalives_count = 5; SET tcp_user_timeout = 15000"
        )

    def is_lock_timeout(self, error: BaseException | None) -> bool:
        return getattr(error, "sqlstate", None) == "55P03"

    def end_frozen_sessions(self, connection: Connection) -> None:
        """Ends those of other runtally processes with our user and database."""
        connection.exec_driver_sql(_END_FROZEN_SESSIONS, (self._frozen_seconds,))

    def explain(self, error: BaseException | None) -> RuntallyError | None:
        """What a driver's error means for the user, or None if it is a bug of ours."""
        import psycopg
        from psycopg import errors

        if isinstance(error, errors.DiskFull):
            return Unavailable("the database's disk is full; free some space")
        if isinstance(error, errors.InsufficientPrivilege):
            return FailedPrecondition(f"the database refused: {first_line(error)}")
        if isinstance(error, errors.ProgramLimitExceeded):
            return InvalidArgument(f"too large for the database: {first_line(error)}")
        if isinstance(error, errors.ReadOnlySqlTransaction):
            self.failovers += 1
        # Deadlocks are operational errors. A standby, during a failover, is read-only.
        passing = (errors.IdleInTransactionSessionTimeout, errors.ReadOnlySqlTransaction)
        if isinstance(error, (psycopg.OperationalError, psycopg.InterfaceError, *passing)):
            return Unavailable(f"the database failed: {first_line(error)}")
        return None


def first_line(error: BaseException) -> str:
    """All of a database's error that may be shown, since PostgreSQL's details quote the row."""
    return redact(str(error).partition("\n")[0])
