"""ListActions."""

import heapq
from collections.abc import Iterator

import msgspec

from executor_service.lifecycle.run import Request
from executor_service.store import actions
from runtally_api.accounting.v1.actions_pb2 import Action
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.database import Database
from service_kit.errors import InvalidArgument
from service_kit.paging import decode_page_token, fill_page, page_size

_AFTER_ALL = 2**63 - 1


async def list_actions(
    database: Database, request: api.ListActionsRequest, run_id: str, only_team: str | None
) -> api.ListActionsResponse:
    if "\0" in request.user:
        raise InvalidArgument("a user's name cannot hold a NUL character")
    size = page_size(request.page_size, default=100, maximum=1000)
    # How far each of the two lists, of starts and of other actions, has been read.
    position = list(decode_page_token(request.page_token, int, int) or (_AFTER_ALL, _AFTER_ALL))
    filters = {"run_id": run_id, "user": request.user, "team_of_run": only_team}
    wanted = {name: value for name, value in filters.items() if value}
    found = await database.read(actions.newest, wanted, position, size + 1)

    def merged() -> Iterator[tuple[tuple[int, ...], Action]]:
        lists = [[(index, row) for row in rows] for index, rows in enumerate(found)]
        for index, row in heapq.merge(*lists, key=lambda each: each[1].time, reverse=True):
            position[index] = row.number
            kind = _kind_of_start(row.request) if index == 0 else row.kind
            action = Action(
                kind=kind, user=row.user, team=row.team, run_id=row.run_id, detail=row.detail
            )
            action.time.FromNanoseconds(int(row.time * 1e9))
            yield tuple(position), action

    response = api.ListActionsResponse()
    response.next_page_token = fill_page(response.actions, merged(), size)
    return response


def _kind_of_start(request: str) -> str:
    return "fork" if msgspec.json.decode(request, type=Request).fork else "start"
