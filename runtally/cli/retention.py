"""The commands that free disk space."""

import click

from runtally.cli import exit_status
from runtally.cli.options import Number, json_option, with_client
from runtally.cli.output import emit, emit_json, tell
from runtally.client import AsyncClient
from runtally.reports.gather import pages
from runtally.reports.plain_text import one_line
from runtally_api.executor.v1.executor_pb2 import (
    CleanWorkspacesRequest,
    PruneRunsRequest,
)

_DAYS = Number(0, 36_500)
_AGE = "Only runs that ended at least this many days ago."
_dry_run_option = click.option("--dry-run", is_flag=True, help="Report, and change nothing.")


@click.command()
@click.option("--older-than", type=_DAYS, default=7, show_default=True, metavar="DAYS", help=_AGE)
@_dry_run_option
@json_option
@with_client
async def clean(client: AsyncClient, older_than: float, dry_run: bool, as_json: bool) -> None:
    """Remove the worktrees and workspaces of completed and cancelled runs.

    One that holds uncommitted or unmerged work is kept.
    """
    request = CleanWorkspacesRequest(older_than_days=older_than, dry_run=dry_run)
    found = await pages(client.executor.CleanWorkspaces, request)
    workspaces = [one for page in found for one in page.workspaces]
    if as_json:
        emit_json(
            [
                {
                    "run_id": one.run_id,
                    "directory": one.directory,
                    "kept_because": one.kept_because or None,
                }
                for one in workspaces
            ]
        )
        return
    for one in workspaces:
        verb = "Kept" if one.kept_because else "Would remove" if dry_run else "Removed"
        emit(one_line(f"{verb} {one.directory}{one.kept_because and f': {one.kept_because}'}"))
    if not workspaces:
        emit(f"No run that ended at least {older_than:g} days ago has a workspace to remove.")


@click.command()
@click.option("--older-than", type=_DAYS, required=True, metavar="DAYS", help=_AGE)
@_dry_run_option
@json_option
@with_client
async def prune(client: AsyncClient, older_than: float, dry_run: bool, as_json: bool) -> int:
    """Remove the outputs, transcripts, artifacts and agent sessions of runs that are over.

    Their totals stay. Runs that can still be resumed are spared; `runtally cancel --abandon`
    gives one up.
    """
    request = PruneRunsRequest(older_than_days=older_than, dry_run=dry_run)
    response = await client.executor.PruneRuns(request)
    count, problems = response.pruned_runs, list(response.problems)
    for problem in problems:
        tell(one_line(f"error: {problem}"))
    if as_json:
        emit_json({"pruned_runs": count, "dry_run": dry_run, "problems": problems})
    else:
        emit(f"{'Would prune' if dry_run else 'Pruned'} {count:,} run{'' if count == 1 else 's'}.")
    return exit_status.FAILED if problems else exit_status.OK
