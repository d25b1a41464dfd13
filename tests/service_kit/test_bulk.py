import traceback
from contextlib import closing

import pytest
from sqlalchemy import BigInteger, Column, Index, LargeBinary, MetaData, Table, Text, select
from sqlalchemy.exc import DBAPIError

from service_kit import bulk
from service_kit.database import Database
from service_kit.errors import Unavailable

things = Table(
    "things",
    MetaData(),
    Column("number", BigInteger, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("amount", BigInteger),
    Column("owner", Text),
    Column("body", LargeBinary),
    Index("things_by_name", "name"),
    Index("things_by_owner", "owner"),
)


@pytest.fixture
async def database(database_url):
    with closing(Database(database_url)) as database:
        await database.write(things.create)
        yield database


async def stored(database):
    query = select(things).order_by(things.c.number)
    return await database.read(lambda connection: list(map(tuple, connection.execute(query))))


async def test_rows_are_stored_as_given_whatever_their_number_and_values(database):
    texts = ["", "NULL", '{a,"b"}\\', "%s ? '", "é\n😀"]
    batches = [
        [(-(2**63), "nothing", None, None, None)],
        [(number, text, 2**63 - 1, text, text.encode()) for number, text in enumerate(texts)],
        [(n, "many", n % 3 or None, None, b"\0\xff" if n % 2 else None) for n in range(9, 524)],
    ]
    for rows in batches:
        await database.write(bulk.write_rows, things, rows, "fail")
    assert await stored(database) == [row for rows in batches for row in rows]


async def test_rows_are_found_and_deleted_by_their_whole_key(database):
    rows = [(1, "a", 0, "b", b""), (2, "a", 0, "", b""), (3, "b", 0, "", b""), (4, "c", 7, "", b"")]
    await database.write(bulk.write_rows, things, rows, "fail")
    found = await database.read(bulk.read_rows, things, "name or owner", [("b",)], "number")
    assert sorted(number for (number,) in found) == [1, 3]

    keys = [(1, "a"), (2, "b"), (3, "a"), (4, "c")]
    await database.write(bulk.delete_rows, things, "number, name", keys, only="amount = 0")
    assert await stored(database) == rows[1:]


async def test_a_failed_write_stores_nothing_and_quotes_no_value(database):
    name = "private-" + "output"
    with pytest.raises(DBAPIError) as caught:
        await database.write(bulk.write_rows, things, [(1, name, 0, "", b"")] * 2, "fail")
    assert name not in "".join(traceback.format_exception(caught.value))
    assert await stored(database) == []


async def test_a_connection_that_is_cut_in_a_transaction_is_an_outage(postgres, postgres_url):
    def write_after_a_cut(connection):
        backend = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        postgres.execute(f"SELECT pg_terminate_backend({backend}, 5000)")
        bulk.write_rows(connection, things, [(1, "a", 0, "", b"")], "fail")

    with closing(Database(postgres_url)) as database:
        await database.write(things.create)
        with pytest.raises(Unavailable):
            await database.write(write_after_a_cut)
        assert await stored(database) == []
