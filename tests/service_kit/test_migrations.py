import asyncio
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from sqlalchemy import Column, Integer, MetaData, Table, Text, inspect

from service_kit.database import Database
from service_kit.errors import FailedPrecondition
from service_kit.migrations import Schema, ensure_schema
from tests.support.schemas import assert_migrations_give_schema

REVISION = """
import sqlalchemy as sa
from alembic import op
revision, down_revision = {revision!r}, {previous!r}
def upgrade():
    {body}
"""
STEPS = [
    "op.create_table('shop_items', sa.Column('id', sa.Integer, primary_key=True))",
    "op.add_column('shop_items', sa.Column('name', sa.Text))",
]


def make_schema(folder, steps):
    folder = folder / f"revisions{len(steps)}"
    folder.mkdir()
    for number, body in enumerate(steps, 1):
        previous = str(number - 1) if number > 1 else None
        text = REVISION.format(revision=str(number), previous=previous, body=body)
        (folder / f"r{number}.py").write_text(text)
    metadata = MetaData()
    columns = [Column("id", Integer, primary_key=True), Column("name", Text)]
    Table("shop_items", metadata, *columns[: len(steps)])
    return Schema("shop", metadata, folder, str(len(steps)))


@pytest.fixture
def old(tmp_path):
    return make_schema(tmp_path, STEPS[:1])


@pytest.fixture
def new(tmp_path):
    return make_schema(tmp_path, STEPS)


@pytest.fixture
def database(database_url):
    with closing(Database(database_url)) as database:
        yield database


def state(connection):
    columns = [column["name"] for column in inspect(connection).get_columns("shop_items")]
    return columns, connection.exec_driver_sql("SELECT * FROM shop_schema_version").all()


async def test_an_older_database_is_migrated_with_its_rows(database, old, new):
    await ensure_schema(database, old)
    await database.write(lambda c: c.exec_driver_sql("INSERT INTO shop_items VALUES (7)"))
    await ensure_schema(database, new)
    assert await database.read(state) == (["id", "name"], [("2",)])
    rows = await database.read(lambda c: c.exec_driver_sql("SELECT * FROM shop_items").all())
    assert rows == [(7, None)]


async def test_a_newer_database_is_refused_untouched(database, old, new):
    await ensure_schema(database, new)
    with pytest.raises(FailedPrecondition, match="newer runtally"):
        await ensure_schema(database, old)
    assert await database.read(state) == (["id", "name"], [("2",)])


async def test_a_migration_that_fails_changes_nothing(database, old, tmp_path):
    await ensure_schema(database, old)
    with pytest.raises(ZeroDivisionError):
        await ensure_schema(database, make_schema(tmp_path, [*STEPS, "1 / 0"]))
    assert await database.read(state) == (["id"], [("1",)])


async def test_tables_without_a_version_are_refused(database, new):
    await database.write(new.metadata.create_all)
    with pytest.raises(FailedPrecondition, match="shop_items but no schema version"):
        await ensure_schema(database, new)


async def test_replicas_that_start_together_create_and_migrate_once(database_url, old, new):
    replicas = [Database(database_url) for _ in range(6)]
    for schema in (old, new):
        await asyncio.gather(*(ensure_schema(replica, schema) for replica in replicas))
    assert await replicas[0].read(state) == (["id", "name"], [("2",)])
    for replica in replicas:
        replica.close()


async def test_the_schema_check_accepts_matching_revisions(database_url, new):
    await assert_migrations_give_schema(database_url, new)


async def test_the_schema_check_notices_a_missing_revision(database_url, old, new):
    with pytest.raises(AssertionError):
        await assert_migrations_give_schema(database_url, replace(old, metadata=new.metadata))


def test_a_new_or_current_database_does_not_load_alembic(tmp_path):
    script = """
import asyncio, pathlib, sys, sqlalchemy
from service_kit.database import Database
from service_kit.migrations import Schema, ensure_schema
schema = Schema("shop", sqlalchemy.MetaData(), pathlib.Path(), "1")
for _ in range(2):
    asyncio.run(ensure_schema(Database("sqlite:///new.db"), schema))
assert "alembic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
