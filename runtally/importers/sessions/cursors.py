"""How far each session of a folder has been imported into one ledger.

This only saves time. The ledger takes the same usage twice without harm, so a cursor is moved after
the ledger has answered, and a file of cursors that is lost or damaged is started again.
"""

import sqlite3
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, field, msgpack

from runtally.importers.sessions.files import LogFile
from service_kit.home import create_private_file

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, files BLOB) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS states (name BLOB PRIMARY KEY, state BLOB);
CREATE TABLE IF NOT EXISTS claims (name BLOB PRIMARY KEY, claims BLOB) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS receipt (event BLOB);
COMMIT;
"""


class Claims(Struct, array_like=True):
    """What the ledger may have been told about a session that later lines can prove wrong."""

    # Each is a session's id and the gap's.
    gaps: set[tuple[str, str]] = set()
    # The time of each, by its id.
    remainders: dict[str, int] = {}

    def __or__(self, other: "Claims") -> "Claims":
        return Claims(self.gaps | other.gaps, self.remainders | other.remainders)


class Cursor(Struct, array_like=True):
    name: bytes
    # As they were when they were read.
    files: list[LogFile] = []
    # What the readers remember of them.
    state: bytes = b""
    claims: Claims = field(default_factory=Claims)


class Busy(Exception):
    """Another import has the cursors open."""


class Cursors:
    """Holds the file locked until it is closed. Use it from one thread."""

    def __init__(self, path: Path) -> None:
        try:
            self._open(path)
        except sqlite3.DatabaseError as error:
            if not _is_damage(error):
                raise
            path.unlink(missing_ok=True)
            self._open(path)

    def _open(self, path: Path) -> None:
        create_private_file(path)
        self._database = sqlite3.connect(path, timeout=0)
        try:
            self._database.executescript(_SCHEMA)
            self._files: dict[bytes, bytes] = dict(self._database.execute("SELECT * FROM files"))
        except sqlite3.DatabaseError as error:
            self.close()
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                raise Busy from None
            raise

    def close(self) -> None:
        self._database.close()

    def behind(self, listing: dict[bytes, list[LogFile]]) -> list[Cursor]:
        """The cursors of the sessions whose files have changed."""
        encode = msgpack.Encoder().encode
        changed = (
            name for name, files in listing.items() if encode(files) != self._files.get(name)
        )
        return list(map(self._load, sorted(changed)))

    def _load(self, name: bytes) -> Cursor:
        cursor = Cursor(name, claims=self._claims(name))
        if files := self._files.get(name):
            cursor.files = msgpack.decode(files, type=list[LogFile])
            cursor.state = self._one("SELECT state FROM states WHERE name = ?", name)
        return cursor

    def _claims(self, name: bytes) -> Claims:
        saved = self._one("SELECT claims FROM claims WHERE name = ?", name)
        return msgpack.decode(saved, type=Claims) if saved else Claims()

    def note_claims(self, cursors: Iterable[Cursor]) -> None:
        """Call this before sending, so that the claims can be retracted even after a kill."""
        with self._database:
            for each in cursors:
                if each.claims.gaps or each.claims.remainders:
                    self._put("claims", each.name, self._claims(each.name) | each.claims)

    def advance(self, cursors: Iterable[Cursor], receipt: bytes) -> None:
        with self._database:
            for each in cursors:
                self._put("files", each.name, each.files)
                self._put("claims", each.name, each.claims)
                self._database.execute("REPLACE INTO states VALUES (?, ?)", (each.name, each.state))
            if receipt:
                self._database.execute(
                    "REPLACE INTO receipt (rowid, event) VALUES (1, ?)", [receipt]
                )

    def take_receipt(self) -> bytes:
        """Removes the last event that the ledger stored, until `advance` puts it back."""
        with self._database:
            receipt = self._one("SELECT event FROM receipt")
            self._database.execute("DELETE FROM receipt")
        return receipt

    def rewind(self) -> None:
        with self._database:
            self._database.execute("DELETE FROM files")
            self._database.execute("DELETE FROM states")
        self._files.clear()

    def _put(self, table: str, name: bytes, value: object) -> None:
        self._database.execute(f"REPLACE INTO {table} VALUES (?, ?)", (name, msgpack.encode(value)))

    def _one(self, query: str, *values: bytes) -> bytes:
        row = self._database.execute(query, values).fetchone()
        return bytes(row[0]) if row else b""


def _is_damage(error: sqlite3.DatabaseError) -> bool:
    return error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
