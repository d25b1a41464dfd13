import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from executor_service.engine.lease import Lease
from executor_service.processes.watchdog import Watchdog


@pytest.mark.parametrize(("trusted_seconds", "is_overdue"), [(0.01, True), (60, False)])
async def test_the_time_that_a_renewal_took_is_not_given_to_the_nodes(trusted_seconds, is_overdue):
    slow = SimpleNamespace(write=lambda *_: asyncio.sleep(0.02))
    with closing(Watchdog("holder", None, has_beats=True)) as watchdog:
        await Lease(slow, "holder", 90, trusted_seconds, print, watchdog.beat).ensure()
        assert watchdog.is_overdue is is_overdue
