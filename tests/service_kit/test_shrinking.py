import sqlite3
from contextlib import closing

import pytest

from service_kit.database import Database, sqlite_url
from service_kit.shrinking import shrink


@pytest.mark.parametrize("from_first_release", [False, True])
async def test_an_open_file_shrinks_and_keeps_its_rows(tmp_path, from_first_release):
    path = tmp_path / "a.db"
    if from_first_release:
        with closing(sqlite3.connect(path)) as old:
            old.execute(f"PRAGMA application_id = {int.from_bytes(b'rtly')}")

    def size():
        return sum(file.stat().st_size for file in tmp_path.iterdir())

    with closing(Database(sqlite_url(path))) as database:

        async def run(statement):
            await database.write(lambda connection: connection.exec_driver_sql(statement))

        async def read(query):
            return await database.read(lambda c: c.exec_driver_sql(query).scalar())

        await run("CREATE TABLE t (name, body)")
        assert await read("PRAGMA auto_vacuum") == (0 if from_first_release else 2)
        for _ in range(2):
            await run("INSERT INTO t VALUES ('old', randomblob(3e6)), ('new', randomblob(9000))")
            await run("DELETE FROM t WHERE name = 'old'")
            assert size() > 3e6
            await shrink(database)
            assert size() < 1e5
        assert await read("SELECT sum(length(body)) FROM t") == 18_000
        assert await read("PRAGMA auto_vacuum") == 2
        assert await read("PRAGMA integrity_check") == "ok"
