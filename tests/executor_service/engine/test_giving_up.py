"""A command gives its runs up after one long outage, and not after many short ones."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from executor_service.delivery.patience import Outage
from executor_service.engine.upkeep import Upkeep
from service_kit.errors import Unavailable
from tests.simulation.scheduler import Process, World


async def _gives_up(outage_seconds):
    """The database is failing whenever the command looks, for 30 seconds."""
    clock, stops = asyncio.get_running_loop().time, []
    delivery = SimpleNamespace(storage=Outage("storage", quiet=True), accounting=Outage("other"))
    held = SimpleNamespace(given_up={}, by_id={}, let_go=stops.append)
    upkeep = SimpleNamespace(_held=held, _delivery=delivery)
    watching = asyncio.create_task(Upkeep.give_up_when_stuck(upkeep, 5))

    async def write(mended_at):
        if clock() < mended_at:
            raise Unavailable("it failed")

    while clock() < 30:
        await delivery.storage.retry_until_available(partial(write, clock() + outage_seconds))
    watching.cancel()
    await asyncio.wait([watching])
    return bool(stops)


@pytest.mark.parametrize(("outage_seconds", "gives_up"), [(0.01, False), (3, False), (8, True)])
def test_only_the_length_of_one_outage_counts(outage_seconds, gives_up):
    world = World(0)
    assert world.run_until(Process(world, "command").spawn(_gives_up(outage_seconds))) is gives_up
