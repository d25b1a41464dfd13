from accounting_service.app import SCHEMA
from tests.support.schemas import assert_migrations_give_schema


async def test_the_migrations_give_the_declared_tables(database_url):
    await assert_migrations_give_schema(database_url, SCHEMA)
