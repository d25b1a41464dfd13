"""The check that each service runs on its migrations."""

from contextlib import closing

from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect

from service_kit.database import Database
from service_kit.migrations import revision_scripts, upgrade


async def assert_migrations_give_schema(database_url, schema):
    """A new database is made from the metadata, so the revisions must arrive at the same place."""
    assert revision_scripts(schema).get_heads() == [schema.head]

    def migrate_and_compare(connection):
        upgrade(connection, schema, schema.head)
        options = {"version_table": schema.version_table, "compare_server_default": True}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, schema.metadata) == []
        # Alembic does not compare primary keys.
        for name, table in schema.metadata.tables.items():
            key = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert key == [column.name for column in table.primary_key], name

    with closing(Database(database_url)) as database:
        await database.write(migrate_and_compare)
