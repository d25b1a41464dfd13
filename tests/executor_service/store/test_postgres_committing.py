import asyncio
import time
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest

from executor_service.store.committing import committing_to
from executor_service.store.statements import Statement
from service_kit.database import Database
from service_kit.errors import Unavailable
from tests.chaos.proxy import Proxy
from tests.support.waiting import wait_until

LARGE = Statement("INSERT INTO notes VALUES ('large', ?)", [b"x" * 30_000_000])
TOUCH = Statement("UPDATE notes SET content = ? WHERE name = 'first'", [b""])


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
        opened = committing_to(database)
        await opened.commit([TOUCH])
        yield opened
        await opened.close()


async def test_a_statement_larger_than_a_socket_holds_is_committed(connection, operator):
    assert (await connection.commit([LARGE]))[0].rows == 1
    assert operator.execute("SELECT max(length(content)) FROM notes").fetchone() == (30_000_000,)


async def test_a_cut_in_the_middle_of_sending_is_an_outage(connection, proxy):
    proxy.stall()
    sending = asyncio.create_task(connection.commit([LARGE]))
    assert not (await asyncio.wait([sending], timeout=0.3))[0]
    proxy.cut()
    proxy.mend()
    with pytest.raises(Unavailable):
        await sending
    assert (await connection.commit([TOUCH]))[0].rows == 1


async def test_text_with_a_nul_is_refused_rather_than_cut_short(connection, operator):
    with pytest.raises(psycopg.DataError):
        await connection.commit([TOUCH, Statement("INSERT INTO notes VALUES (?)", ["a\0b"])])
    assert operator.execute("SELECT name FROM notes").fetchall() == [("first",)]


async def test_a_freeze_in_a_large_transaction_keeps_no_lock(connection, operator):
    free = "SELECT 1 FROM notes WHERE name = 'first' FOR UPDATE SKIP LOCKED"

    class FreezesBeforeItsLast(list):
        def __iter__(self):
            yield from self[:-1]
            time.sleep(0.2)
            wait_until(lambda: operator.execute(free).fetchone(), timeout=20, what="the lock")
            yield self[-1]

    filler = [Statement("INSERT INTO notes VALUES (?, ?)", [name, b"x" * 40_000]) for name in "abc"]
    with pytest.raises(Unavailable):
        await connection.commit(FreezesBeforeItsLast([TOUCH, *filler]))


async def test_an_error_does_not_quote_the_row(connection):
    with pytest.raises(psycopg.IntegrityError) as failure:
        await connection.commit([Statement("INSERT INTO notes VALUES (?)", ["first"])])
    assert "notes_pkey" in str(failure.value) and "first" not in str(failure.value)
