"""The commands that continue a run, or do a part of it again."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from runtally.cli.following import see_through
from runtally.cli.manner import choose_manner, manner_options
from runtally.cli.options import (
    budget_options,
    complete_workflow,
    run_argument,
    with_executed_run,
)
from runtally.client import AsyncClient, budget_limit
from runtally.client.projects import project_root, read_workflow
from runtally_api.executor.v1.executor_pb2 import GetRunResponse, WorkflowFiles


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
@manner_options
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
    **flags: bool,
) -> int:
    """Continue a failed or paused run. Completed nodes are restored, not run again.

    A new limit replaces the run's, and what was spent still counts against it.
    """
    manner = choose_manner(**flags)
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
@manner_options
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
    **flags: bool,
) -> int:
    """Start a new run at the node named by --from. RUN is left as it is.

    The new run takes the results above that node at no cost, with the files and the agent's
    session as they were when the node began.
    """
    if not from_node:
        raise click.UsageError("give --from NODE, the node that the fork starts from")
    manner = choose_manner(**flags)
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
