"""What differs between SQLite and PostgreSQL: connecting, beginning, the clock and the errors.

Connections are in autocommit mode, so a transaction starts with `begin_read` or `begin_write`.
"""

import sqlite3
import time
from importlib.util import find_spec
from typing import Any

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from service_kit.environment import hide, redact
from service_kit.errors import FailedPrecondition, InvalidArgument, RuntallyError, Unavailable
from service_kit.extras import install_command
from service_kit.home import create_private_file, typed_path

BUSY_SECONDS = 30
_URL_FORMS = "write sqlite:///PATH, or postgresql:// and then USER:PASSWORD@HOST/NAME"
_APPLICATION_ID = int.from_bytes(b"rtly")


def driver_for(text: str, frozen_seconds: float) -> "SqliteDriver | PostgresDriver":
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        # The URL is not quoted, since it may hold a password.
        raise InvalidArgument(f"the database URL is malformed; {_URL_FORMS}") from None
    backend = url.get_backend_name()
    if backend == "sqlite":
        return SqliteDriver(url)
    if backend in {"postgres", "postgresql"}:
        return PostgresDriver(url, frozen_seconds)
    raise InvalidArgument(f"{backend} databases are not supported; {_URL_FORMS}")


class SqliteDriver:
    begin_read = "BEGIN"
    begin_write = "BEGIN IMMEDIATE"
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

    def connect(self) -> sqlite3.Connection:
        """A connection in WAL mode that syncs each commit, and waits for locks."""
        # SQLite gives its other files the permissions of this one.
        create_private_file(self.path)
        connection = sqlite3.connect(
            self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            self._claim(connection)
            _enter_wal_mode(connection)
            connection.execute("PRAGMA synchronous = FULL")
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


def _enter_wal_mode(connection: sqlite3.Connection) -> None:
    # Changing the mode does not wait for locks, so processes that open a new file collide here.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
        else:
            return


class PostgresDriver:
    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    begin_write = "BEGIN ISOLATION LEVEL READ COMMITTED"
    now = "extract(epoch from clock_timestamp())::float8"

    def __init__(self, url: URL, frozen_seconds: float) -> None:
        if not find_spec("psycopg"):
            raise FailedPrecondition(
                f"PostgreSQL needs the postgres extra; run `{install_command('postgres')}`"
            )
        if "@" in (url.host or ""):  # Errors would quote this host, which is half a password.
            raise InvalidArgument("write an @ in the database password as %40")
        self.url = url.set(drivername="postgresql+psycopg")
        _, from_url = self.url.get_dialect()().create_connect_args(self.url)
        hide(str(from_url.get("password", "")))
        # For `psycopg.connect` or `AsyncConnection.connect`. A dead network shows within 15 s.
        self.connect_arguments: dict[str, Any] = {
            "application_name": "runtally",
            "client_encoding": "utf8",
            "connect_timeout": 5,
            "keepalives_idle": 5,
            "keepalives_interval": 2,
            "keepalives_count": 5,
            "tcp_user_timeout": 15_000,
            **from_url,
            "autocommit": True,
        }
        # To run once on each new connection.
        self.session_setup = (
            f"SET idle_in_transaction_session_timeout = {int(frozen_seconds * 1000)};"
            "SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2;"
            "SET tcp_keepalives_count = 5; SET tcp_user_timeout = 15000"
        )

    def connect(self) -> Any:
        import psycopg

        try:
            connection = psycopg.connect(**self.connect_arguments)
        except psycopg.ProgrammingError as error:
            raise InvalidArgument(f"the database URL has an {first_line(error)}") from None
        connection.execute(self.session_setup)
        return connection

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
        # Deadlocks are operational errors. A standby, during a failover, is read-only.
        passing = (errors.IdleInTransactionSessionTimeout, errors.ReadOnlySqlTransaction)
        if isinstance(error, (psycopg.OperationalError, psycopg.InterfaceError, *passing)):
            return Unavailable(f"the database failed: {first_line(error)}")
        return None


def first_line(error: BaseException) -> str:
    """All of a database's error that may be shown, since PostgreSQL's details quote the row."""
    return redact(str(error).partition("\n")[0])
