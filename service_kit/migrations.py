"""Brings a service's tables up to date. Alembic is imported only when they are behind."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import Column, Connection, MetaData, String, Table, func, inspect, select, text
from sqlalchemy.exc import DBAPIError

from service_kit.database import Database
from service_kit.errors import FailedPrecondition

if TYPE_CHECKING:
    from alembic.script import ScriptDirectory


@dataclass(frozen=True)
class Schema:
    # The prefix of the service's tables, such as "accounting". Services may share a database.
    name: str
    metadata: MetaData
    # A folder of Alembic revision files. It needs no env.py.
    revisions: Path
    # The newest revision, stated here so that a current database costs no Alembic import.
    head: str

    @property
    def version_table(self) -> str:
        return f"{self.name}_schema_version"


async def ensure_schema(database: Database, schema: Schema) -> None:
    """Create or migrate the tables in one transaction. Processes may call this at the same time."""
    if await database.read(_peek_version, schema) != schema.head:
        await database.write(_bring_up_to_date, schema)


def revision_scripts(schema: Schema) -> "ScriptDirectory":
    from alembic.script import ScriptDirectory

    folder = str(schema.revisions)
    return ScriptDirectory(folder, version_locations=[folder], recursive_version_locations=True)


def upgrade(connection: Connection, schema: Schema, target: str) -> None:
    """Run the revisions up to `target`. This is the Alembic environment of every service."""
    from alembic.operations import Operations
    from alembic.runtime.migration import MigrationContext, MigrationStep

    scripts = revision_scripts(schema)

    def steps(current: Any, _context: object) -> list[MigrationStep]:
        pending = reversed(list(scripts.iterate_revisions(target, current, implicit_base=True)))
        return [MigrationStep.upgrade_from_script(scripts.revision_map, one) for one in pending]

    options = {"fn": steps, "version_table": schema.version_table, "transactional_ddl": True}
    context = MigrationContext.configure(connection, opts=options)
    with Operations.context(context):
        context.run_migrations()


def _version(connection: Connection, schema: Schema) -> str | None:
    return connection.exec_driver_sql(f"SELECT version_num FROM {schema.version_table}").scalar()


def _peek_version(connection: Connection, schema: Schema) -> str | None:
    try:
        return _version(connection, schema)
    except DBAPIError:
        # No such table. Any other cause comes up again, and is reported, in the next step.
        return None


def _bring_up_to_date(connection: Connection, schema: Schema) -> None:
    # On SQLite a write transaction already excludes all others.
    if connection.dialect.name == "postgresql":
        # Importing Alembic on a busy machine must not count as a frozen client.
        connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = '2min'"))
        connection.execute(text("SET LOCAL lock_timeout = 0"))
        lock = zlib.crc32(schema.version_table.encode())
        connection.execute(select(func.pg_advisory_xact_lock(lock)))
    tables = set(inspect(connection).get_table_names())
    version = _version(connection, schema) if schema.version_table in tables else None
    if version == schema.head:
        return
    if version is None:
        _create(connection, schema, tables)
    elif version in {script.revision for script in revision_scripts(schema).walk_revisions()}:
        upgrade(connection, schema, schema.head)
    else:
        raise FailedPrecondition(
            f"the {schema.name} database is at schema {version}, from a newer runtally (this one "
            f"knows up to {schema.head}); it was left untouched, so upgrade runtally"
        )


def _create(connection: Connection, schema: Schema, existing: set[str]) -> None:
    if clashes := existing & set(schema.metadata.tables):
        raise FailedPrecondition(
            f"the {schema.name} database has the table {min(clashes)} but no schema version; "
            "restore a whole backup, or use an empty database"
        )
    schema.metadata.create_all(connection, checkfirst=False)
    column = Column("version_num", String(32), primary_key=True)
    versions = Table(schema.version_table, MetaData(), column)
    versions.create(connection, checkfirst=True)
    connection.execute(versions.insert().values(version_num=schema.head))
