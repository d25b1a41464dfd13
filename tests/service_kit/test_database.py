import asyncio
import sqlite3
import stat
import subprocess
import sys
import threading
import traceback
from contextlib import closing

import pytest
from sqlalchemy import select, text
from sqlalchemy.exc import DBAPIError, IntegrityError

from service_kit.database import Database, sqlite_url
from service_kit.errors import FailedPrecondition, InvalidArgument, Unavailable
from tests.support.postgres import Postgres
from tests.support.waiting import eventually

CREATE = "CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT UNIQUE)"


def run(connection, statement, **parameters):
    result = connection.execute(text(statement), parameters)
    return result.all() if result.returns_rows else None


def count(connection):
    return run(connection, "SELECT count(*) FROM items")[0][0]


@pytest.fixture
def connect():
    opened = []

    def connect(url, **options):
        opened.append(Database(url, **options))
        return opened[-1]

    yield connect
    for database in opened:
        database.close()


@pytest.fixture
async def database(connect, database_url):
    database = connect(database_url)
    await database.write(run, CREATE)
    return database


async def test_a_failed_transaction_leaves_nothing(database):
    def fail(connection):
        run(connection, "INSERT INTO items VALUES (1, 'a')")
        raise KeyError

    with pytest.raises(KeyError):
        await database.write(fail)
    await database.write(run, "INSERT INTO items VALUES (2, 'b')")
    assert await database.read(run, "SELECT id FROM items") == [(2,)]


async def test_a_failed_commit_leaves_no_transaction_open(connect, tmp_path):
    database = connect(sqlite_url(tmp_path / "a.db"))
    await database.write(run, CREATE)

    def break_a_deferred_constraint(connection):
        connection.connection.executescript(
            "PRAGMA foreign_keys = ON; BEGIN; INSERT INTO items VALUES (1, 'a');"
            "CREATE TABLE parts (item REFERENCES items DEFERRABLE INITIALLY DEFERRED);"
            "INSERT INTO parts VALUES (2)"
        )

    with pytest.raises(IntegrityError):
        await database.write(break_a_deferred_constraint)
    assert await database.write(count) == 0


async def test_a_read_sees_one_moment(database):
    loop = asyncio.get_running_loop()

    def count_around_a_write(connection):
        before = count(connection)
        write = database.write(run, "INSERT INTO items VALUES (1, 'a')")
        asyncio.run_coroutine_threadsafe(write, loop).result()
        return before, count(connection)

    assert await database.read(count_around_a_write) == (0, 0)
    assert await database.read(count) == 1


async def test_the_clock_is_unix_time(database):
    assert 1.7e9 < await database.read(lambda c: c.scalar(select(database.now))) < 4e9


async def test_errors_quote_no_values(database):
    name = "private-" + "output"
    await database.write(run, "INSERT INTO items VALUES (1, :name)", name=name)
    with pytest.raises(IntegrityError) as caught:
        await database.write(run, "INSERT INTO items VALUES (2, :name)", name=name)
    assert name not in "".join(traceback.format_exception(caught.value))


async def test_a_wrong_query_is_not_called_an_outage(database):
    with pytest.raises(DBAPIError, match="missing"):
        await database.read(run, "SELECT * FROM missing")


@pytest.mark.parametrize(
    "url",
    [
        "",
        "state.db",
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite://state.db",
        "mysql://me:hunter22@localhost/db",
        "postgresql://me:hunter22@localhost:port/db",
        "postgresql://me:hunter22@localhost:1,localhost:port/db",
        "postgresql://me:x@hunter22@localhost/db",
        "postgresql:/me:hunter22@localhost/db",
        "postgresql://me:hunter22@localhost/db?colour=red",
    ],
)
async def test_a_bad_url_is_refused_without_its_password(connect, url):
    with pytest.raises(InvalidArgument) as caught:
        await connect(url).read(count)
    assert "hunter22" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(FailedPrecondition, match=r"install .*\[postgres\]"):
        Database("postgresql://localhost/db")


async def test_sqlite_files_are_private_and_durable(connect, tmp_path):
    path = tmp_path / "new é folder? 100%41" / "a.db"
    database = connect(sqlite_url(path))
    await database.write(run, CREATE)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
    assert modes == {"a.db": 0o600, "a.db-wal": 0o600, "a.db-shm": 0o600}
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    assert await database.read(run, "PRAGMA synchronous") == [(2,)]


def test_processes_can_open_a_new_file_together(tmp_path):
    script = """
import asyncio, sys
from service_kit.database import Database
for line in sys.stdin:
    database = Database(line)
    asyncio.run(database.write(lambda c: c.exec_driver_sql("CREATE TABLE IF NOT EXISTS t (n)")))
    database.close()
    print("ok", flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(4)]
    for round_number in range(25):
        for process in processes:
            print(sqlite_url(tmp_path / str(round_number) / "a.db"), file=process.stdin)
        assert [process.stdout.readline() for process in processes] == ["ok\n"] * 4
    for process in processes:
        process.communicate()


async def test_a_file_that_is_no_database_is_left_alone(connect, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("shopping list\n" * 100)
    with pytest.raises(FailedPrecondition, match=r"notes\.txt is damaged or is not a database"):
        await connect(sqlite_url(path)).write(run, CREATE)
    assert path.read_text() == "shopping list\n" * 100


async def test_another_programs_database_is_left_alone(connect, tmp_path):
    path = tmp_path / "theirs.db"
    with closing(sqlite3.connect(path)) as theirs:
        theirs.execute(CREATE)
    before = path.read_bytes()
    with pytest.raises(FailedPrecondition, match="another program's database"):
        await connect(sqlite_url(path)).read(count)
    assert path.read_bytes() == before


async def test_a_path_that_cannot_be_a_file_is_named(connect, tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "a.db"):
        with pytest.raises(FailedPrecondition, match=str(tmp_path)):
            await connect(sqlite_url(path)).read(count)


async def test_a_full_disk_is_named_and_loses_nothing(connect, tmp_path):
    database = connect(sqlite_url(tmp_path / "a.db"))
    await database.write(run, CREATE)
    await database.write(run, "INSERT INTO items VALUES (1, 'kept')")
    large = "INSERT INTO items VALUES (2, zeroblob(1000000))"
    await database.write(run, "PRAGMA max_page_count = 10")
    with pytest.raises(Unavailable, match="is full"):
        await database.write(run, large)
    assert await database.read(run, "SELECT name FROM items") == [("kept",)]
    await database.write(run, "PRAGMA max_page_count = 10000")
    await database.write(run, large)
    assert await database.read(count) == 2


async def test_the_postgres_scheme_is_accepted(connect, postgres_url):
    database = connect(postgres_url.replace("postgresql://", "postgres://"))
    assert await database.read(run, "SELECT 1") == [(1,)]


async def test_it_recovers_from_a_restart(connect, postgres):
    with Postgres(durable=False) as server:
        database = connect(server.create_database())
        await database.write(run, CREATE)
        await asyncio.gather(*(database.read(run, "SELECT pg_sleep(0.05)") for _ in range(5)))
        server.restart(crash=True)
        assert await asyncio.gather(*(database.read(count) for _ in range(10))) == [0] * 10
        server.stop()
        for _ in range(10):
            with pytest.raises(Unavailable, match="the database failed"):
                await database.write(count)
        server.start()
        assert await asyncio.gather(*(database.read(count) for _ in range(10))) == [0] * 10


async def test_a_connection_cut_in_a_transaction_is_an_outage(connect, postgres_url):
    database = connect(postgres_url)
    with pytest.raises(Unavailable):
        await database.write(run, "SELECT pg_terminate_backend(pg_backend_pid())")
    assert await database.read(run, "SELECT 1") == [(1,)]


async def test_a_frozen_process_loses_its_locks(connect, postgres_url):
    frozen, other = connect(postgres_url, frozen_seconds=2), connect(postgres_url)
    locked, thawed = threading.Event(), threading.Event()

    def freeze(connection):
        run(connection, "SELECT pg_advisory_xact_lock(1)")
        locked.set()
        thawed.wait(60)

    stuck = asyncio.ensure_future(frozen.write(freeze))
    await eventually(locked.is_set)
    await other.write(run, "SELECT pg_advisory_xact_lock(1)")
    thawed.set()
    with pytest.raises(Unavailable):
        await stuck


async def test_a_deadlock_can_be_tried_again(connect, postgres_url):
    database = connect(postgres_url)
    both_hold_one = threading.Barrier(2)

    def lock(connection, first, second):
        run(connection, "SET LOCAL deadlock_timeout = 20")
        run(connection, f"SELECT pg_advisory_xact_lock({first})")
        both_hold_one.wait()
        run(connection, f"SELECT pg_advisory_xact_lock({second})")

    attempts = database.write(lock, 1, 2), database.write(lock, 2, 1)
    results = await asyncio.gather(*attempts, return_exceptions=True)
    assert {type(result) for result in results} == {Unavailable, type(None)}
