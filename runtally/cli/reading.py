"""The commands that look at runs and change nothing."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC

import click

from runtally.cli.endings import print_run
from runtally.cli.options import (
    json_option,
    pairs_option,
    run_argument,
    with_client,
    with_executed_run,
)
from runtally.cli.output import emit, emit_json, tell, warn
from runtally.cli.progress import Progress
from runtally.client import AsyncClient
from runtally.reports.gather import pages, whole_run_id
from runtally.reports.plain_text import aligned, one_line
from runtally.reports.run_json import run_header_json
from runtally.reports.run_lists import update_totals, with_recorded_runs
from runtally.reports.run_table import run_table
from runtally.reports.run_view import RUN_STATUSES, top_level_id
from runtally_api.accounting.v1.accounting_pb2 import (
    ListEventsRequest,
    ListRecordedRunsRequest,
    StoredEvent,
)
from runtally_api.accounting.v1.spend_pb2 import Filter
from runtally_api.accounting.v1.usage_pb2 import Totals
from runtally_api.executor.v1.executor_pb2 import ReadLogsRequest, ReadLogsResponse, Run
from service_kit.errors import NotFound, PermissionDenied, Unavailable


@click.command()
@run_argument
@json_option
@with_client
async def show(client: AsyncClient, run_id: str, as_json: bool) -> None:
    """Show the nodes, result and usage of RUN."""
    await print_run(client, run_id, as_json, durations=True)


@click.command()
@click.option("--status", type=click.Choice(list(RUN_STATUSES.values())), help="Only these runs.")
@click.option("--waiting", is_flag=True, help="Only paused runs that need a person.")
@click.option("--workflow", default="", metavar="NAME", help="Only runs of this workflow.")
@pairs_option("--label", "labels", "Only runs with it.")
@click.option("--parent", default="", metavar="RUN", help="The sub-runs of this run.")
@click.option("--all", "sub_runs", is_flag=True, help="Sub-runs too; their parents count them.")
@click.option("--sessions", is_flag=True, help="Sessions from logs and telemetry instead.")
@click.option(
    "--limit", type=click.IntRange(1, 10**9), metavar="N", help="[default: 20; 1,000 with --json]"
)
@json_option
@with_client
async def runs(
    client: AsyncClient,
    status: str | None,
    waiting: bool,
    workflow: str,
    labels: dict[str, str],
    parent: str,
    sub_runs: bool,
    sessions: bool,
    limit: int | None,
    as_json: bool,
) -> None:
    """List runs, newest first, with what each has cost."""
    if sessions and waiting:
        raise click.UsageError("a session never waits; leave out --sessions or --waiting")
    limit = limit or (1000 if as_json else 20)
    filters = ListRecordedRunsRequest(
        status=status or "",
        workflow=workflow,
        parent_run_id=parent and await _whole_id(client, parent),
        include_sub_runs=sub_runs,
        sessions=None if parent and not sessions else sessions,
        where=[Filter(key=f"label:{key}", value=value) for key, value in labels.items()],
    )
    found, so_far = await _all_runs(client, filters, waiting, limit + 1)
    if as_json:
        emit_json([run_header_json(run) for run in found[:limit]])
    elif found:
        emit(run_table(found[:limit], so_far))
    elif waiting:
        tell("No run needs a person.")
    else:
        tell("No sessions." if sessions else "No runs. `--sessions` lists imported sessions.")
    if len(found) > limit:
        tell(f"These are the newest {limit:,}; --limit shows more.")


@click.command()
@run_argument
@click.argument("node", default="")
@with_client
async def output(client: AsyncClient, run_id: str, node: str) -> None:
    """Print the whole output of NODE, or else the result of RUN."""
    try:
        text = await client.output(run_id, node)
    except NotFound:
        if node:
            await _check_node(client, run_id, node)
        raise
    emit(text, end="" if text.endswith("\n") else "\n")


@click.command()
@run_argument
@click.argument("node", default="")
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends or needs a person.")
@json_option
@with_executed_run
async def logs(client: AsyncClient, run_id: str, node: str, follow: bool, as_json: bool) -> None:
    """Print what the agents of RUN said and did, and what its scripts printed."""
    attempts: dict[str, ReadLogsResponse] = {}
    texts: dict[str, list[str]] = {}
    line_end = last_heading = ""
    if node and follow:
        await _check_node(client, run_id, node)
    request = ReadLogsRequest(run_id=run_id, node_id=node, follow=follow)
    async for part in client.executor.ReadLogs(request):
        heading = attempt_heading(part)
        if as_json:
            texts.setdefault(heading, []).append(part.text)
        else:
            above = "" if heading == last_heading else f"{line_end}{heading}\n"
            emit(above + part.text, end="")
            last_heading = heading
            line_end = "" if part.text.endswith("\n") else "\n"
        attempts.setdefault(heading, part)
    if node and not attempts:
        await _check_node(client, run_id, node)
    if as_json:
        emit_json([_attempt_json(attempts[key], parts) for key, parts in texts.items()])
    elif attempts:
        emit(line_end, end="")
    else:
        tell("Nothing was logged, or the run has been pruned.")


@click.command()
@run_argument
@json_option
@with_client
async def events(client: AsyncClient, run_id: str, as_json: bool) -> None:
    """List the events of RUN as accounting stored them, with what validation left out."""
    from google.protobuf.json_format import MessageToDict

    request = ListEventsRequest(run_id=await _whole_id(client, run_id), omit_outputs=not as_json)
    stored = [
        one for page in await pages(client.accounting.ListEvents, request) for one in page.events
    ]
    if not stored:
        raise NotFound(f"accounting has no events of run {run_id!r}")
    if as_json:
        emit_json([MessageToDict(one, preserving_proto_field_name=True) for one in stored])
    else:
        emit("\n".join(aligned(_event_rows(stored))))


async def _all_runs(
    client: AsyncClient, filters: ListRecordedRunsRequest, waiting: bool, limit: int
) -> tuple[list[Run], dict[str, Totals]]:
    """The executor's runs and the imported or recorded ones, and the totals of those that run."""
    executor, found = None if filters.sessions else client.services.optional_executor, []
    if executor or waiting:
        try:
            found = await client.list(
                status=filters.status,
                workflow=filters.workflow,
                parent_run_id=filters.parent_run_id,
                include_sub_runs=filters.include_sub_runs,
                labels={one.key.removeprefix("label:"): one.value for one in filters.where},
                waiting=waiting,
                limit=limit,
            )
        except NotFound:
            pass  # The parent may be one that only accounting knows.
        except PermissionDenied:
            if waiting or not client.services.has_accounting:
                raise
            executor = None  # The role `spend` has accounting's list alone.
    if not (client.services.has_accounting or filters.sessions):
        return found, {}
    try:
        with client.services.asking():
            so_far = await update_totals(client.accounting, found)
            if not waiting:
                found = await with_recorded_runs(executor, client.accounting, found, filters, limit)
            return found, so_far
    except Unavailable as error:
        if executor is None:
            raise
        warn(
            "recorded and imported runs are left out, and costs are as each run stored them: "
            f"{error}"
        )
        return found, {}


def attempt_heading(part: ReadLogsResponse) -> str:
    iteration = f", iteration {part.iteration}" if part.iteration else ""
    return one_line(
        f"== {part.node_id} (invocation {part.invocation}{iteration}, attempt {part.attempt}) =="
    )


def _attempt_json(first: ReadLogsResponse, texts: list[str]) -> dict[str, object]:
    return {
        "node": first.node_id,
        "invocation": first.invocation,
        "iteration": first.iteration or None,
        "attempt": first.attempt,
        "text": "".join(texts),
    }


async def _check_node(client: AsyncClient, run_id: str, node_id: str) -> None:
    """Tell a misspelt node from one with nothing to show, if the executor has the run's graph."""
    known: list[str] = []
    with suppress(NotFound):
        if client.services.has_executor:
            known = [node.node_id for node in (await client.get(run_id)).nodes]
    if known and top_level_id(node_id, known) not in known:
        raise NotFound(f"the run has no node {node_id!r}; it has {one_line(', '.join(known), 200)}")


async def _whole_id(client: AsyncClient, run_id: str) -> str:
    if not client.services.has_accounting:
        return (await client.get(run_id, run_only=True)).run.run_id
    return await whole_run_id(client.services.optional_executor, client.accounting, run_id)


def _event_rows(stored: Iterable[StoredEvent]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    progress = Progress(Run())
    for one in stored:
        event = one.event
        node = progress.apply(event)
        ended = event.invocation_ended
        note = node.note if node else event.invocation_started.cause or ended.status
        left_out = (f"left out: {reason}" for reason in one.left_out)
        rows.append(
            (
                f"{event.invocation}.{event.sequence}",
                event.time.ToDatetime(UTC).astimezone().strftime("%H:%M:%S"),
                event.WhichOneof("payload") or "",
                event.node_id + (event.iteration and f" [{event.iteration}]"),
                "; ".join(filter(None, [one_line(note, 100), *left_out])),
            )
        )
    return rows
