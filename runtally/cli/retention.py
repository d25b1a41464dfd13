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
@click.argument("run_id", metavar="[RUN]", default="")
@click.option("--older-than", type=_DAYS, default=7, show_default=True, metavar="DAYS", help=_AGE)
@click.option("--force", is_flag=True, help="Remove RUN's even if work is lost with it.")
@_dry_run_option
@json_option
@with_client
async def clean(
    client: AsyncClient, run_id: str, older_than: float, force: bool, dry_run: bool, as_json: bool
) -> int:
    """Remove the worktree or workspace of RUN, or those of old completed and cancelled runs.

    One that holds uncommitted or unmerged work is kept. A squash merge counts as merged.
    """
    if force and not run_id:
        raise click.UsageError("--force discards work, so it needs a RUN")
    request = CleanWorkspacesRequest(
        older_than_days=older_than, dry_run=dry_run, run_id=run_id, force=force
    )
    found = await pages(client.executor.CleanWorkspaces, request)
    workspaces = [one for page in found for one in page.workspaces]
    is_refused = bool(run_id) and any(one.kept_because for one in workspaces)
    status = exit_status.FAILED if is_refused else exit_status.OK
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
        return status
    for one in workspaces:
        verb = "Kept" if one.kept_because else "Would remove" if dry_run else "Removed"
        emit(one_line(f"{verb} {one.directory}{one.kept_because and f': {one.kept_because}'}"))
    if is_refused and not force:
        tell("To remove it all the same, add --force.")
    elif run_id and not workspaces:
        emit("The run has no workspace of its own.")
    elif not workspaces:
        emit(f"No run that ended at least {older_than:g} days ago has a workspace to remove.")
    return status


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
