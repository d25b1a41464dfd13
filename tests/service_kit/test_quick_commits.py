import asyncio
import threading
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest
from sqlalchemy import Column, LargeBinary, MetaData, Table, Text, update

from service_kit import quick_commits
from service_kit.database import Database, sqlite_url
from service_kit.errors import Unavailable
from service_kit.statements import Template, insert_all
from service_kit.write_gate import writes_paused
from tests.chaos.proxy import Proxy

notes = Table("notes", MetaData(), Column("name", Text), Column("content", LargeBinary))
INSERT = Template(notes.c, lambda *parts: insert_all(notes, *parts).returning(notes.c.name))
TOUCH = Template(
    [Column("which", Text)],
    lambda given, _: update(notes).where(notes.c.name == given["which"]).values(name="first"),
).of([{"which": "first"}])


def note(name, content=b""):
    return INSERT.of([{"name": name, "content": content}])


LARGE = note("large", b"x" * 30_000_000)


@pytest.fixture
def operator(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("CREATE TABLE notes (name text PRIMARY KEY, content bytea)")
        connection.execute("INSERT INTO notes VALUES ('first', '')")
        yield connection


@pytest.fixture
def proxy(postgres_url):
    with closing(Proxy(urlsplit(postgres_url).port)) as opened:
        yield opened


@pytest.fixture
async def connection(postgres_url, operator, proxy):
    url = postgres_url.replace(f":{urlsplit(postgres_url).port}/", f":{proxy.port}/")
    with closing(Database(url, frozen_seconds=1)) as database:
        await database.commit([TOUCH])
        yield database


async def test_a_statement_larger_than_a_socket_holds_is_committed(connection, operator):
    assert await connection.commit([LARGE]) == [[("large",)]]
    assert operator.execute("SELECT max(length(content)) FROM notes").fetchone() == (30_000_000,)


async def test_a_cut_in_the_middle_of_sending_is_an_outage(connection, proxy):
    proxy.stall()
    sending = asyncio.create_task(connection.commit([LARGE]))
    assert not (await asyncio.wait([sending], timeout=0.3))[0]
    proxy.cut()
    proxy.mend()
    with pytest.raises(Unavailable):
        await sending
    assert await connection.commit([note("next")]) == [[("next",)]]


async def test_text_with_a_nul_is_refused_rather_than_cut_short(connection, operator):
    with pytest.raises(psycopg.DataError):
        await connection.commit([TOUCH, note("a\0b")])
    assert operator.execute("SELECT name FROM notes").fetchall() == [("first",)]


@pytest.fixture
async def on_sqlite(tmp_path):
    with closing(Database(sqlite_url(tmp_path / "a.db"))) as database:
        await database.write(notes.create)
        await database.commit([note("first")])
        yield database


async def test_no_write_begins_while_writes_are_paused(on_sqlite):
    with writes_paused():
        writes = [on_sqlite.commit([note("a")]), on_sqlite.write(lambda c: None)]
        done, pending = await asyncio.wait(map(asyncio.create_task, writes), timeout=0.2)
        assert not done
    await asyncio.gather(*pending)


async def test_commits_to_a_slow_disk_leave_the_event_loop(on_sqlite, monkeypatch):
    monkeypatch.setattr(quick_commits, "SLOW_DISK_SECONDS", 0)
    for _ in range(quick_commits.SLOW_COMMITS):
        await on_sqlite.commit([note("a")])
    threads = []

    class Rows(list):
        def __iter__(self):
            threads.append(threading.current_thread())
            return super().__iter__()

    assert await on_sqlite.commit([INSERT.of(Rows(note("b").rows))]) == [[("b",)]]
    assert threads and threading.current_thread() not in threads


async def test_an_error_does_not_quote_the_row(connection):
    with pytest.raises(psycopg.IntegrityError) as failure:
        await connection.commit([note("first")])
    assert "notes_pkey" in str(failure.value) and "first" not in str(failure.value)
