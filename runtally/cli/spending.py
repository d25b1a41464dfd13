"""The commands that look at a window of days."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from runtally.cli.formats import deliver, format_options
from runtally.cli.options import json_option, pair, with_client
from runtally.cli.output import emit, emit_json, warn
from runtally.client import AsyncClient
from runtally.importers.sessions import take_in_new_sessions
from runtally.reports.documents import as_markdown, as_text
from runtally.reports.gather import pages, whole_run_id
from runtally.reports.repricings import repricing_json, repricings_table
from runtally.reports.spend import (
    gather_spend,
    limit_lines,
    spend_csv,
    spend_json,
    spend_report,
    spend_request,
)
from runtally.reports.summary import unpriced_notes
from runtally.reports.tables import Document
from runtally_api.accounting.v1.spend_pb2 import (
    GetSpendRequest,
    ListLimitsRequest,
    ListRepricingsRequest,
    RepriceRequest,
)

_IMPORT_HINT = (
    "`runtally import claude` and `runtally import codex` add the sessions on this machine."
)
_WINDOW_HINT = "No usage was found in these days. Leave out --since and --until to see all days."


def _window_options(command: Callable[..., Any]) -> Callable[..., Any]:
    since = click.option(
        "--since",
        default="",
        metavar="DATE",
        help="The first day: YYYY-MM-DD, YYYY-MM, today, yesterday, week, month, last-week, "
        "last-month, 7d, 2w.",
    )
    until = click.option("--until", default="", metavar="DATE", help="The last day, included.")
    zone = click.option(
        "--tz", default="", metavar="ZONE", help="As in Asia/Tokyo.  [default: UTC]"
    )
    return since(until(zone(command)))


@click.command()
@click.option(
    "--by", multiple=True, metavar="KEY", help="Group by this. Repeatable.  [default: model]"
)
@click.option(
    "--where",
    multiple=True,
    metavar="KEY=VALUE",
    type=pair,
    help="Only this usage. Repeat a key to allow several values.",
)
@click.option("--sub-runs", is_flag=True, help="Count sub-runs under the workflow and run on top.")
@_window_options
@format_options("table", "md", "json", "csv", "html")
@with_client
async def spend(
    client: AsyncClient,
    by: tuple[str, ...],
    where: Sequence[tuple[str, str]],
    sub_runs: bool,
    since: str,
    until: str,
    tz: str,
    form: str,
    file: Path | None,
) -> None:
    """Add up the usage of all runs, with the share that was thrown away.

    A KEY is model, provider, workflow, node, run, session, response, project, user, source, day,
    week, month or label:KEY.
    """
    await take_in_new_sessions(client, warn)
    whole_id = partial(whole_run_id, client.services.optional_executor, client.accounting)
    where = [(key, await whole_id(value) if key == "run" else value) for key, value in where]
    request = spend_request(by, where, since, until, tz, sub_runs)
    if form == "html":
        from runtally.reports.html.pages import spend_page

        request.include_sub_runs |= not any(key in ("workflow", "run") for key, _ in where)
        splits = {}
        for key in dict.fromkeys([*by, "model", "workflow", "node", "day"]):
            request.group_by[:] = [key]
            splits[key] = await gather_spend(client.accounting, request)
        deliver(spend_page(request, splits), file)
        return
    found = await gather_spend(client.accounting, request)
    if form == "csv":
        deliver(spend_csv(request, found), file)
        return
    limits = (await client.accounting.ListLimits(ListLimitsRequest())).limits
    if form == "json":
        deliver(spend_json(request, found, limits), file)
    else:
        hint = _WINDOW_HINT if since or until else _IMPORT_HINT
        notes = limit_lines(limits) if found.rows or where else [hint]
        report = spend_report(request, found, notes)
        deliver((as_markdown if form == "md" else as_text)(report), file)


@click.command()
@_window_options
@click.option("--model", default="", metavar="NAME", help="Only this model.")
@click.option("--reason", default="", metavar="TEXT", help="Kept with the record of the change.")
@click.option("--dry-run", is_flag=True, help="Show the change without making it.")
@click.option("--history", is_flag=True, help="List past repricings instead.")
@json_option
@with_client
async def reprice(
    client: AsyncClient, tz: str, dry_run: bool, history: bool, as_json: bool, **scope: str
) -> None:
    """Price stored usage again with the current prices, and record the change."""
    notes = []
    if history:
        if tz or dry_run or any(scope.values()):
            raise click.UsageError("--history lists every repricing, and takes only --json")
        listed = await pages(client.accounting.ListRepricings, ListRepricingsRequest())
        repricings = [repricing for page in listed for repricing in page.repricings]
        title = "Repricings, newest first" if repricings else "Nothing has been repriced."
    else:
        request = RepriceRequest(time_zone=tz, dry_run=dry_run, **scope)
        repricings = [(await client.accounting.Reprice(request)).repricing]
        title = "Would reprice; nothing was changed" if dry_run else "Repriced"
        title = title if repricings[0].changes else "No cost changes with the current prices."
        if not (as_json or (dry_run and repricings[0].changes)):
            notes = await _left_unpriced(client, request)
    if as_json:
        described = [repricing_json(repricing) for repricing in repricings]
        emit_json(described if history else described[0])
    else:
        emit(as_text(Document(title, [], [repricings_table(repricings)], notes)))


async def _left_unpriced(client: AsyncClient, request: RepriceRequest) -> list[str]:
    """A misspelt name, here or in the price file, would otherwise look like success."""
    window = GetSpendRequest(
        by="model", since=request.since, until=request.until, time_zone=request.time_zone
    )
    found = await gather_spend(client.accounting, window)
    if request.model and request.model not in (row.key for row in found.rows):
        return [f"No usage of {request.model} was found; `runtally spend` lists the models."]
    return unpriced_notes(found.unpriced)
