"""Reads as much of a paged list as a caller wants."""

from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from runtally.client.connections import Services
from runtally.client.values import message_of
from runtally.reports.gather import each_page
from runtally_api.accounting.v1 import actions_pb2
from runtally_api.executor.v1 import executor_pb2
from service_kit.errors import NotFound, PermissionDenied

T = TypeVar("T")

_LARGEST_PAGE = 1000


def page_size(limit: int) -> int:
    return max(1, min(limit, _LARGEST_PAGE))


async def first_items(pages: AsyncIterator[Iterable[T]], limit: int) -> list[T]:
    items: list[T] = []
    async for page in pages:
        items.extend(page)
        if len(items) >= limit:
            break
    return items[:limit]


async def list_actions(
    services: Services, run_id: str, user: str, limit: int
) -> list[actions_pb2.Action]:
    """Those of both services, newest first. It is enough that the token may ask one of them."""
    sources: list[tuple[Any, Any]] = []
    if services.has_executor:
        sources.append((services.executor.ListActions, executor_pb2.ListActionsRequest))
    if services.has_accounting:
        sources.append((services.accounting.ListActions, actions_pb2.ListActionsRequest))
    found, refusals = [], []
    for rpc, request_type in sources:
        request = message_of(request_type, run_id=run_id, user=user, page_size=page_size(limit))
        pages: AsyncIterator[Any] = each_page(rpc, request)
        try:
            # The run may be one that only accounting knows.
            with suppress(NotFound), services.asking():
                found += await first_items((page.actions async for page in pages), limit)
        except PermissionDenied as error:
            refusals.append(error)
    if len(refusals) == len(sources):
        raise refusals[0]
    return sorted(found, key=lambda each: each.time.ToNanoseconds(), reverse=True)[:limit]
