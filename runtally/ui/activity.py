"""What the nodes of running runs are doing. Each run's events are read once."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from runtally.cli.progress import Progress
from runtally.client import AsyncClient
from runtally.reports.gather import each_page
from runtally_api.accounting.v1.accounting_pb2 import ListEventsRequest
from runtally_api.executor.v1.executor_pb2 import Run


@dataclass
class _Followed:
    progress: Progress
    # The invocation and sequence of the last event that was applied.
    position: tuple[int, int] = (0, 0)


class Activities:
    def __init__(self) -> None:
        self._followed: dict[str, _Followed] = {}
        self._reading = asyncio.Lock()

    async def of(self, client: AsyncClient, runs: Sequence[Run]) -> dict[str, Progress]:
        """By run id. Runs that are not asked about are forgotten."""
        async with self._reading:
            followed = await asyncio.gather(*(self._catch_up(client, run) for run in runs))
            self._followed = {each.progress.run.run_id: each for each in followed}
            return {run_id: each.progress for run_id, each in self._followed.items()}

    async def _catch_up(self, client: AsyncClient, run: Run) -> _Followed:
        followed = self._followed.get(run.run_id)
        if followed is None:
            nodes = [] if run.parent_run_id else (await client.get(run.run_id)).nodes
            followed = _Followed(Progress(run, [node.node_id for node in nodes]))
        request = ListEventsRequest(run_id=run.run_id, omit_outputs=True)
        request.after_invocation, request.after_sequence = followed.position
        async for page in each_page(client.accounting.ListEvents, request):
            for stored in page.events:
                followed.progress.apply(stored.event)
                followed.position = stored.event.invocation, stored.event.sequence
        return followed
