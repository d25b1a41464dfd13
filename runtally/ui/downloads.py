"""The whole of what a page shows only a part of. Each gives a file's name and its parts."""

import asyncio
from collections.abc import AsyncIterator, Callable

from runtally.cli.reading import attempt_heading
from runtally.reports.spend import gather_spend, spend_csv
from runtally.ui.pages.spend import window_of
from runtally.ui.visits import Visit
from runtally_api.accounting.v1.accounting_pb2 import ReadOutputRequest
from runtally_api.executor.v1.executor_pb2 import ReadChangesRequest, ReadLogsRequest

File = tuple[str, AsyncIterator[bytes]]
Download = Callable[[Visit], File]


def spend(visit: Visit) -> File:
    async def parts() -> AsyncIterator[bytes]:
        window = window_of(visit)
        found = await gather_spend(visit.client.accounting, window)
        yield (await asyncio.to_thread(spend_csv, window, found)).encode()

    return "spend.csv", parts()


def output(visit: Visit) -> File:
    request = ReadOutputRequest(
        run_id=visit.run_id, node_id=visit.given("node"), iteration=visit.given("iteration")
    )
    parts = visit.client.accounting.ReadOutput(request)
    return "output.txt", (part.text.encode() async for part in parts)


def patch(visit: Visit) -> File:
    request = ReadChangesRequest(run_id=visit.run_id, node_id=visit.given("node"))
    parts = visit.client.executor.ReadChanges(request)
    return "changes.patch", (part.patch async for part in parts)


def transcript(visit: Visit) -> File:
    async def parts() -> AsyncIterator[bytes]:
        request, last = ReadLogsRequest(run_id=visit.run_id, node_id=visit.given("node")), ""
        async for part in visit.client.executor.ReadLogs(request):
            if visit.given("iteration") not in ("", part.iteration):
                continue
            heading = attempt_heading(part)
            yield (part.text if heading == last else f"\n{heading}\n{part.text}").encode()
            last = heading

    return "transcript.txt", parts()
