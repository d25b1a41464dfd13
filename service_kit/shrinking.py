"""Gives a SQLite file's unused pages back to the disk. PostgreSQL's autovacuum needs no help."""

import asyncio
import sqlite3
import time
from contextlib import closing

from service_kit.database import Database
from service_kit.drivers import SqliteDriver
from service_kit.write_gate import writing

_PAGES_AT_ONCE = 256
_READERS_WAIT_MS = 200


async def shrink(database: Database) -> None:
    """Other writers get their turn after each megabyte."""
    if isinstance(driver := database.driver, SqliteDriver):
        try:
            await asyncio.to_thread(_shrink, driver)
        except sqlite3.Error as error:
            raise (driver.explain(error) or error) from None


def _shrink(driver: SqliteDriver) -> None:
    with closing(driver.connect()) as connection:

        def pragma(name: str) -> int:
            return int(connection.execute(f"PRAGMA {name}").fetchone()[0])

        def write(statements: str) -> None:
            began = time.monotonic()
            with writing():
                # `execute` would stop a vacuum after its first page.
                connection.executescript(statements)
            time.sleep(min(time.monotonic() - began, 0.1))

        free_pages = pragma("freelist_count")
        if pragma("auto_vacuum"):
            for _ in range(0, free_pages, _PAGES_AT_ONCE):
                write(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")
        elif free_pages > pragma("page_count") / 10:
            # A file of version 0.1.0 cannot shrink in steps until it has been copied once.
            write("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        # The file shrinks as the log is moved into it. After a long reader, a later commit does so.
        write(f"PRAGMA busy_timeout = {_READERS_WAIT_MS}; PRAGMA wal_checkpoint(TRUNCATE)")
