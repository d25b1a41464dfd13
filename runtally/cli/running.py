"""The commands that start, continue, follow and stop runs."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from runtally.cli import exit_status
from runtally.cli.endings import print_run
from runtally.cli.following import Follower, Manner, leave, print_followed, see_through
from runtally.cli.interrupts import interruptions
from runtally.cli.options import (
    budget_options,
    complete_workflow,
    db_option,
    json_option,
    model_options,
    pairs,
    run_argument,
    use_client,
    with_executed_run,
)
from runtally.cli.output import reserve_stdout, tell
from runtally.client import AsyncClient, budget_limit, is_active, status_name
from runtally.client.connections import service_addresses
from runtally.client.projects import project_root, read_workflow
from runtally.client.waiting import Claim
from runtally_api.executor.v1.executor_pb2 import GetRunResponse, WorkflowFiles, Workspace
from service_kit.errors import FailedPrecondition

_no_wait_option = click.option(
    "--no-wait", is_flag=True, help="Leave when the run pauses for a time, an event or a quota."
)


def _manner_options(command: Callable[..., Any]) -> Callable[..., Any]:
    detach = click.option("--detach", is_flag=True, help="Return, and let the run go on.")
    quiet = click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
    return detach(_no_wait_option(quiet(json_option(command))))


def _prepare(as_json: bool, quiet: bool, detach: bool, no_wait: bool) -> Manner:
    """Refuse what would fail only after the run had been set going."""
    if detach and no_wait:
        raise click.UsageError("a detached run is seen through its waits; leave out --no-wait")
    if len(service_addresses()) == 1:
        raise FailedPrecondition("set both RUNTALLY_EXECUTOR and RUNTALLY_ACCOUNTING, or neither")
    reserve_stdout()
    return Manner(as_json, quiet, detach, no_wait)


@click.command()
@click.argument("workflow", shell_complete=complete_workflow)
@click.argument("message", nargs=-1, metavar="[MESSAGE]")
@click.option(
    "--input",
    "inputs",
    metavar="K=V",
    multiple=True,
    callback=pairs,
    help="One of the workflow's inputs.",
)
@click.option(
    "--label",
    "labels",
    metavar="K=V",
    multiple=True,
    callback=pairs,
    help="For grouping spend, and for standing budgets.",
)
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
@_manner_options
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
    **manner_options: bool,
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

        print_plan(files, inputs, budget, provider, model, manner_options["as_json"])
        return exit_status.OK
    manner = _prepare(**manner_options)
    workspace = Workspace(
        directory=directory,
        no_worktree=no_worktree,
        git_url=git_url,
        git_ref=git_ref,
        branch=branch,
        base_branch=base,
    )

    async def start(client: AsyncClient) -> int:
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
        return await see_through(client, starting, manner)

    try:
        return use_client(db, start)
    except FailedPrecondition as error:
        at_terminal = sys.stdin.isatty() and sys.stderr.isatty() and not manner.as_json
        if not (at_terminal and "current_branch" in error.facts):
            raise
        workspace.MergeFrom(_ask_where_to_start(**error.facts))
    return use_client(db, start)


def _ask_where_to_start(current_branch: str, base_branch: str) -> Workspace:
    choices = {
        "1": (f"{current_branch} (--from HEAD)", Workspace(git_ref="HEAD")),
        "2": (f"{base_branch} (--base {base_branch})", Workspace(base_branch=base_branch)),
    }
    tell(f"{current_branch} differs from {base_branch}. Where should the run start?")
    for key, (text, _) in choices.items():
        tell(f"  {key}  {text}")
    names = {current_branch: "1", base_branch: "2"}
    while True:
        typed = click.prompt("Start from", err=True).strip()
        if choice := choices.get(names.get(typed, typed)):
            return choice[1]
        tell("Type 1 or 2.")


def _redo_options(command: Callable[..., Any]) -> Callable[..., Any]:
    from_node = click.option(
        "--from", "from_node", default="", metavar="NODE", help="Run it and what follows it again."
    )
    model = click.option("--model", default="", help="With --from: the model of those nodes.")
    reload = click.option(
        "--reload", is_flag=True, help="Take the edited files, and run again what changed."
    )
    workflow = click.option(
        "--workflow",
        default="",
        metavar="PATH",
        shell_complete=complete_workflow,
        help="Reload from this file, if it has moved or is outside the project.",
    )
    return from_node(model(reload(workflow(budget_options(command)))))


@click.command()
@click.argument("run_id", metavar="RUN", default="")
@click.option("--due", is_flag=True, help="Instead of RUN: all whose time or event has come.")
@_redo_options
@click.option("--force", is_flag=True, help="Go on although accounting has lost events.")
@click.option("--fresh", is_flag=True, help="Start unfinished agent calls again, in new sessions.")
@_manner_options
@with_executed_run
async def resume(
    client: AsyncClient,
    run_id: str,
    due: bool,
    from_node: str,
    model: str,
    max_cost: str | None,
    max_tokens: int | None,
    reload: bool,
    workflow: str,
    force: bool,
    fresh: bool,
    **manner_options: bool,
) -> int:
    """Continue a failed or paused run. Completed nodes are restored, not run again.

    A new limit replaces the run's, and what was spent still counts against it.
    """
    manner = _prepare(**manner_options)
    if due == bool(run_id):
        raise click.UsageError("give either RUN or --due")
    if due:
        changes = (from_node, model, reload, workflow, force, fresh)
        if any(changes) or budget_limit(max_cost, max_tokens):
            raise click.UsageError("--due changes nothing about the runs; give RUN for that")
        from runtally.cli.due_runs import resume_due

        return await resume_due(client, manner)
    run_id, files = await _edited_files(client, run_id, reload, workflow)
    resuming = partial(
        AsyncClient.resume,
        run_id=run_id,
        max_cost_usd=max_cost,
        max_tokens=max_tokens,
        reload=files,
        force=force,
        fresh=fresh,
        from_node=from_node,
        model=model,
    )
    return await see_through(client, resuming, manner)


@click.command()
@run_argument
@_redo_options
@_manner_options
@with_executed_run
async def fork(
    client: AsyncClient,
    run_id: str,
    from_node: str,
    model: str,
    max_cost: str | None,
    max_tokens: int | None,
    reload: bool,
    workflow: str,
    **manner_options: bool,
) -> int:
    """Start a new run at the node named by --from. RUN is left as it is.

    The new run takes the results above that node at no cost, with the files and the agent's
    session as they were when the node began.
    """
    if not from_node:
        raise click.UsageError("give --from NODE, the node that the fork starts from")
    manner = _prepare(**manner_options)
    run_id, files = await _edited_files(client, run_id, reload, workflow)
    forking = partial(
        AsyncClient.fork,
        run_id=run_id,
        from_node=from_node,
        model=model,
        max_cost_usd=max_cost,
        max_tokens=max_tokens,
        reload=files,
    )
    return await see_through(client, forking, manner)


async def _edited_files(
    client: AsyncClient, run_id: str, reload: bool, workflow: str
) -> tuple[str, WorkflowFiles | None]:
    """With the id of the run that they were read for, since "last" may come to mean another."""
    if not (reload or workflow):
        return run_id, None
    found = await client.get(run_id)
    return found.run.run_id, read_workflow(*_origin(found, workflow, client.embedded))


def _origin(found: GetRunResponse, workflow: str, embedded: bool) -> tuple[str | Path, Path]:
    """The workflow to read again, and its project."""
    started_here = embedded and found.source_directory
    projects = [*([Path(found.source_directory)] if started_here else []), project_root()]
    for project in projects:
        if not workflow and (project / found.source_workflow).is_file():
            return project / found.source_workflow, project
    return workflow or found.run.workflow, projects[0]


def _decision_command(fixed_decision: str, description: str) -> click.Command:
    async def answer(
        client: AsyncClient,
        run_id: str,
        comment: tuple[str, ...],
        gate_id: str,
        decision: str = fixed_decision,
        **manner_options: bool,
    ) -> int:
        manner = _prepare(**manner_options)
        deciding = partial(
            AsyncClient.decide,
            run_id=run_id,
            decision=",".join(part.strip() for part in decision.split(",")),
            comment=" ".join(comment),
            gate_id=gate_id,
        )
        return await see_through(client, deciding, manner)

    gate_option = click.option(
        "--gate", "gate_id", default="", metavar="ID", help="Answer only the question with this id."
    )
    command = gate_option(_manner_options(with_executed_run(answer)))
    command = click.argument("comment", nargs=-1, metavar="[COMMENT]")(command)
    if not fixed_decision:
        command = click.argument("decision")(command)
    return click.command(help=description)(run_argument(command))


approve = _decision_command("approve", "Approve the gate that RUN is paused at, and continue it.")
reject = _decision_command("reject", "Reject the gate that RUN is paused at.")
decide = _decision_command("", "Give the gate that RUN is paused at one of its decisions.")


@click.command()
@run_argument
@click.argument("event")
@click.argument("payload", default="", metavar="[JSON]")
@_manner_options
@with_executed_run
async def signal(
    client: AsyncClient, run_id: str, event: str, payload: str, **manner_options: bool
) -> int:
    """Send EVENT to the `wait` nodes of RUN, and follow it on. JSON becomes their `payload`."""
    manner = _prepare(**manner_options)
    signalling = partial(AsyncClient.signal, run_id=run_id, event=event, payload=payload)
    return await see_through(client, signalling, manner, Claim.PASSER_BY)


@click.command()
@run_argument
@click.option("--abandon", is_flag=True, help="Cancel a failed run too, so that it can be pruned.")
@json_option
@with_executed_run
async def cancel(client: AsyncClient, run_id: str, abandon: bool, as_json: bool) -> None:
    """Stop RUN and its sub-runs for good, and keep their usage."""
    cancelled = await client.cancel(run_id, abandon=abandon, wait=True)
    await print_run(client, cancelled.run_id, as_json)


@click.command()
@run_argument
@click.option("--exit-status", "as_status", is_flag=True, help="Exit as `run` would, not with 0.")
@_no_wait_option
@json_option
@with_executed_run
async def watch(
    client: AsyncClient, run_id: str, as_status: bool, no_wait: bool, as_json: bool
) -> int:
    """Follow RUN until it ends or needs a person. Ctrl-C leaves it going.

    With no servers, a run that is due goes on in this command if no other waits for it.
    """
    reserve_stdout()
    watched, manner = (await client.get(run_id)).run, Manner(as_json, no_wait=no_wait)
    with interruptions() as interrupted:
        watched = await Follower(client, watched, manner, Claim.WATCHER, interrupted).follow()
    if is_active(watched):
        return await leave(client, watched, as_json)
    await print_followed(client, watched, as_json)
    if interrupted.is_set():
        return exit_status.INTERRUPTED
    return (
        exit_status.of_run(status_name(watched), watched.outcome) if as_status else exit_status.OK
    )
