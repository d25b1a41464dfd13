"""The commands that check and correct the ledger."""

import click

from runtally.cli import exit_status
from runtally.cli.options import json_option, with_client
from runtally.cli.output import emit, emit_json, tell
from runtally.client import AsyncClient
from runtally.reports import figures
from runtally.reports.gather import pages, whole_run_id
from runtally.reports.plain_text import aligned, one_line
from runtally.reports.run_json import Json, time_json
from runtally_api.accounting.v1 import spend_pb2 as pb


@click.group()
def ledger() -> None:
    """Check the ledger's sums against its events, repair them, or void a run's usage."""


@ledger.command()
@json_option
@with_client
async def verify(client: AsyncClient, as_json: bool) -> int:
    """Recount all events. Exits 1 if a stored sum differs."""
    audit = (await client.accounting.VerifyLedger(pb.VerifyLedgerRequest())).audit
    _show(audit, as_json, "`runtally ledger rebuild` puts them right.")
    return exit_status.FAILED if audit.difference_count else exit_status.OK


@ledger.command()
@json_option
@with_client
async def rebuild(client: AsyncClient, as_json: bool) -> None:
    """Recount all events, and put right every stored sum that differs."""
    audit = (await client.accounting.RebuildLedger(pb.RebuildLedgerRequest())).audit
    _show(audit, as_json, "All have been put right.")


def _show(audit: pb.Audit, as_json: bool, remedy: str) -> None:
    read = f"{audit.events:,} events of {audit.runs:,} runs"
    if as_json:
        fields = ("runs", "events", "difference_count")
        counts = {name: getattr(audit, name) for name in fields}
        emit_json(counts | {"differences": list(audit.differences)})
    elif audit.difference_count:
        emit("\n".join(map(one_line, audit.differences)))
        emit(f"Differences from a recount of {read}: {audit.difference_count:,}. {remedy}")
    else:
        emit(f"Every sum equals a recount of {read}.")


@ledger.command()
@click.argument("run_id", metavar="RUN")
@click.option("--reason", required=True, metavar="TEXT", help="Kept with the record.")
@json_option
@with_client
async def void(client: AsyncClient, run_id: str, reason: str, as_json: bool) -> None:
    """Take what RUN and its sub-runs have spent so far out of every total and budget.

    Its events stay, and so does a record of the correction. It cannot be undone.
    """
    run_id = await whole_run_id(client.services.optional_executor, client.accounting, run_id)
    request = pb.VoidRunRequest(run_id=run_id, reason=reason)
    record = (await client.accounting.VoidRun(request)).voiding
    if as_json:
        emit_json(_voiding_json(record))
    else:
        tell(f"Voided {figures.usage_line(record.usage)} of run {one_line(record.run_id)}.")


@ledger.command()
@json_option
@with_client
async def voided(client: AsyncClient, as_json: bool) -> None:
    """List the runs that were voided, newest first."""
    listed = await pages(client.accounting.ListVoidings, pb.ListVoidingsRequest())
    records = [record for page in listed for record in page.voidings]
    if as_json:
        emit_json([_voiding_json(record) for record in records])
    elif records:
        rows = [("TIME (UTC)", "RUN", "COST", "REASON"), *map(_voiding_row, records)]
        emit("\n".join(aligned(rows, right={2})))
    else:
        tell("Nothing has been voided.")


def _voiding_row(record: pb.Voiding) -> tuple[str, str, str, str]:
    time = f"{record.time.ToDatetime():%Y-%m-%d %H:%M}"
    return time, one_line(record.run_id), figures.cost(record.usage), one_line(record.reason)


def _voiding_json(record: pb.Voiding) -> Json:
    return {
        "time": time_json(record.time),
        "run_id": record.run_id,
        "reason": record.reason,
        "usage": figures.totals_json(record.usage),
    }
