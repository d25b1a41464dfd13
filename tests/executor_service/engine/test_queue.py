from contextlib import closing
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from executor_service.app import SCHEMA
from executor_service.engine.upkeep import Upkeep
from executor_service.store import runs
from service_kit.database import Database
from service_kit.migrations import ensure_schema
from tests.executor_service.store.test_store import create


async def test_a_run_that_ends_while_the_queue_is_read_sends_no_later_run_through_it(database_url):
    held = SimpleNamespace(draining=False, slots=SimpleNamespace(free=1), by_id={"a1": Mock()})
    dispatcher = SimpleNamespace(backlog=False, has_in_hand=held.by_id.__contains__)
    with closing(Database(database_url)) as database:
        await ensure_schema(database, SCHEMA)
        await create(database, "a1", holder="one")
        read = database.read

        async def read_as_the_run_ends(work, *arguments):
            answer = await read(work, *arguments)
            if work is runs.claimable:
                held.by_id.clear()
            return answer

        database.read = read_as_the_run_ends
        upkeep = Upkeep(database, Mock(), dispatcher, held, Mock(holder="one", ensure=AsyncMock()))

        assert await upkeep._waiting_runs() == []
        assert not dispatcher.backlog
        # One that the database shows as ours, and that was not in hand, is taken up again.
        assert [run.id for run in await upkeep._waiting_runs()] == ["a1"]
