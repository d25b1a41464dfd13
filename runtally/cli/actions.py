"""The command that lists who did what."""

import click

from runtally.cli.options import json_option, with_client
from runtally.cli.output import emit, emit_json, tell
from runtally.client import AsyncClient
from runtally.reports.plain_text import aligned, one_line
from runtally.reports.run_json import Json, time_json
from runtally.reports.run_view import short_id
from runtally_api.accounting.v1.actions_pb2 import Action


@click.command()
@click.argument("run_id", metavar="[RUN]", default="")
@click.option("--user", default="", metavar="NAME", help="Only what this user did.")
@click.option("--limit", type=click.IntRange(1, 10**9), default=100, show_default=True, metavar="N")
@json_option
@with_client
async def actions(client: AsyncClient, run_id: str, user: str, limit: int, as_json: bool) -> None:
    """List who started or steered runs, changed budgets or corrected the ledger, newest first."""
    found = await client.actions(run_id, user=user, limit=limit + 1)
    if as_json:
        emit_json([_json(action) for action in found[:limit]])
    elif found:
        heading = ("TIME (UTC)", "USER", "TEAM", "ACTION", "RUN", "DETAIL")
        emit("\n".join(aligned([heading, *map(_row, found[:limit])])))
    else:
        tell("No actions.")
    if len(found) > limit:
        tell(f"These are the newest {limit:,}; --limit shows more.")


def _row(action: Action) -> tuple[str, ...]:
    cells = (action.user, action.team, action.kind, short_id(action.run_id), action.detail)
    return f"{action.time.ToDatetime():%Y-%m-%d %H:%M:%S}", *map(one_line, cells)


def _json(action: Action) -> Json:
    names = ("kind", "user", "team", "run_id", "detail")
    return {"time": time_json(action.time)} | {
        name: getattr(action, name) or None for name in names
    }
