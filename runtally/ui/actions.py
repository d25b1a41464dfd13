"""What the buttons do. Each action returns the address to show next, or "" to stay."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from runtally.cli.background import SetOff, set_off_in_background
from runtally.client import AsyncClient
from runtally.client.waiting import Claim
from runtally.ui.links import run_url
from runtally.ui.pages.start import files_of
from runtally.ui.visits import Visit
from runtally_api.executor.v1.executor_pb2 import Run, Workspace
from service_kit.errors import InvalidArgument

Fields = Mapping[str, str]
_INPUT = "input:"


async def _start(visit: Visit, fields: Fields) -> str:
    place, where = fields.get("place", ""), fields.get("where", "").strip()
    if place in ("git_url", "directory") and not where:
        raise InvalidArgument("give the git URL or the folder that the run is to work in")
    starting = partial(
        AsyncClient.start,
        workflow=await asyncio.to_thread(files_of, visit.setup, _needed(fields, "workflow")),
        message=fields.get("message", ""),
        inputs={
            name.removeprefix(_INPUT): value
            for name, value in fields.items()
            if name.startswith(_INPUT) and value
        },
        max_cost_usd=_cost_limit(fields),
        model=_model(fields),
        project=visit.setup.project,
        workspace=Workspace(
            git_url=where if place == "git_url" else "",
            directory=where if place == "directory" else "",
        ),
        empty=place == "empty",
        idempotency_key=fields.get("once", ""),
    )
    return run_url((await _set_off(visit, starting)).run_id)


async def _answer(visit: Visit, fields: Fields) -> str:
    answering = partial(
        AsyncClient.decide,
        run_id=_needed(fields, "run"),
        decision=_needed(fields, "decision"),
        comment=fields.get("comment", ""),
        gate_id=_needed(fields, "gate"),
    )
    await _set_off(visit, answering)
    return ""


async def _resume(visit: Visit, fields: Fields) -> str:
    resuming = partial(
        AsyncClient.resume,
        run_id=_needed(fields, "run"),
        from_node=fields.get("node", ""),
        model=_model(fields),
        max_cost_usd=_cost_limit(fields),
        fresh=bool(fields.get("fresh")),
    )
    await _set_off(visit, resuming)
    return ""


async def _fork(visit: Visit, fields: Fields) -> str:
    forking = partial(
        AsyncClient.fork,
        run_id=_needed(fields, "run"),
        from_node=_needed(fields, "node"),
        model=_model(fields),
        max_cost_usd=_cost_limit(fields),
    )
    return run_url((await _set_off(visit, forking)).run_id)


async def _signal(visit: Visit, fields: Fields) -> str:
    signalling = partial(
        AsyncClient.signal,
        run_id=_needed(fields, "run"),
        event=_needed(fields, "event"),
        payload=fields.get("payload", "").strip(),
    )
    await _set_off(visit, signalling, Claim.PASSER_BY)
    return ""


async def _cancel(visit: Visit, fields: Fields) -> str:
    await visit.client.cancel(_needed(fields, "run"), abandon=bool(fields.get("abandon")))
    return ""


BY_NAME: dict[str, Callable[[Visit, Fields], Awaitable[str]]] = {
    "start": _start,
    "answer": _answer,
    "resume": _resume,
    "fork": _fork,
    "signal": _signal,
    "cancel": _cancel,
}


async def _set_off(visit: Visit, set_off: SetOff, claim: Claim = Claim.STARTER) -> Run:
    """An embedded run gets a process of its own, so that it outlives the dashboard."""
    if visit.client.embedded:
        return await set_off_in_background(visit.client, set_off, claim)
    return await set_off(visit.client)


def _needed(fields: Fields, name: str) -> str:
    if not fields.get(name):
        raise InvalidArgument(f"the {name} is missing")
    return fields[name]


def _cost_limit(fields: Fields) -> str | None:
    return fields.get("max_cost", "").strip() or None


def _model(fields: Fields) -> str:
    return fields.get("model", "").strip()
