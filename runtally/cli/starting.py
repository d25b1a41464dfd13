"""The command that starts a run."""

import sys
from functools import partial

import click

from runtally.cli import exit_status
from runtally.cli.following import see_through
from runtally.cli.manner import choose_manner, manner_options
from runtally.cli.options import (
    budget_options,
    complete_workflow,
    db_option,
    model_options,
    pairs_option,
    use_client,
)
from runtally.cli.output import tell
from runtally.client import AsyncClient, budget_limit
from runtally.client.projects import read_workflow
from runtally_api.executor.v1.executor_pb2 import Workspace
from service_kit.errors import FailedPrecondition


@click.command()
@click.argument("workflow", shell_complete=complete_workflow)
@click.argument("message", nargs=-1, metavar="[MESSAGE]")
@pairs_option("--input", "inputs", "One of the workflow's inputs.")
@pairs_option("--label", "labels", "For grouping spend, and for standing budgets.")
@budget_options
@model_options
@click.option(
    "--max-parallel",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="How many nodes may run at once.",
)
@click.option("--no-worktree", is_flag=True, help="Work in the directory itself.")
@click.option(
    "--directory", default="", metavar="PATH", help="Work here, on the executor's machine."
)
@click.option("--git-url", default="", metavar="URL", help="Work in a clone of this repository.")
@click.option("--empty", is_flag=True, help="Work in an empty folder.")
@click.option(
    "--from", "git_ref", default="", metavar="REF", help="Where the worktree or clone starts."
)
@click.option("--branch", default="", metavar="NAME", help="The name of the run's branch.")
@click.option("--base", default="", metavar="BRANCH", help="The base branch, $BASE_BRANCH.")
@click.option(
    "--idempotency-key",
    default="",
    metavar="KEY",
    help="Repeating the command with this key starts no second run.",
)
@click.option("--dry-run", is_flag=True, help="Show the graph, models and budget, and run nothing.")
@manner_options
@db_option
def run(
    workflow: str,
    message: tuple[str, ...],
    inputs: dict[str, str],
    labels: dict[str, str],
    max_cost: str | None,
    max_tokens: int | None,
    provider: str,
    model: str,
    max_parallel: int | None,
    no_worktree: bool,
    directory: str,
    git_url: str,
    empty: bool,
    git_ref: str,
    branch: str,
    base: str,
    idempotency_key: str,
    dry_run: bool,
    db: str | None,
    **flags: bool,
) -> int | None:
    """Run WORKFLOW, a name or a file's path. Its nodes read MESSAGE as $ARGUMENTS.

    Exit status: 0 completed, 1 failed (or its outcome is) or cancelled, 2 bad usage or workflow,
    3 paused.
    """
    if directory and git_url:
        raise click.UsageError("give --directory or --git-url, not both")
    if empty and (directory or git_url or no_worktree):
        raise click.UsageError("--empty goes with none of --directory, --git-url and --no-worktree")
    if no_worktree and not git_url and (branch or git_ref):
        raise click.UsageError("--branch and --from shape a worktree; leave out --no-worktree")
    budget = budget_limit(max_cost, max_tokens)
    files = read_workflow(workflow)
    if dry_run:
        from runtally.cli.dry_run import print_plan

        print_plan(files, inputs, budget, provider, model, flags["as_json"])
        return exit_status.OK
    manner = choose_manner(**flags)
    workspace = Workspace(
        directory=directory,
        no_worktree=no_worktree,
        git_url=git_url,
        git_ref=git_ref,
        branch=branch,
        base_branch=base,
    )

    starting = partial(
        AsyncClient.start,
        workflow=files,
        message=" ".join(message),
        inputs=inputs,
        labels=labels,
        max_cost_usd=max_cost,
        max_tokens=max_tokens,
        workspace=workspace,
        empty=empty,
        provider=provider,
        model=model,
        max_parallel=max_parallel or 0,
        idempotency_key=idempotency_key,
    )
    start = partial(see_through, set_off=starting, manner=manner)
    try:
        return use_client(db, start)
    except FailedPrecondition as error:
        at_terminal = sys.stdin.isatty() and sys.stderr.isatty() and not manner.as_json
        if not (at_terminal and "current_branch" in error.facts):
            raise
        workspace.MergeFrom(_ask_where_to_start(**error.facts))
    return use_client(db, start)


def _ask_where_to_start(current_branch: str, base_branch: str) -> Workspace:
    tell(f"{current_branch} differs from {base_branch}. Where should the run start?")
    tell(f"  1  {current_branch} (--from HEAD)\n  2  {base_branch} (--base {base_branch})")
    choices = click.Choice(["1", "2", current_branch, base_branch])
    answer = click.prompt("Start from", type=choices, show_choices=False, err=True)
    if answer in ("1", current_branch):
        return Workspace(git_ref="HEAD")
    return Workspace(base_branch=base_branch)
