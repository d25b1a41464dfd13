"""The commands that report on runs."""

from pathlib import Path

import click

from runtally.cli.formats import deliver, format_options
from runtally.cli.options import run_argument, with_client
from runtally.client import AsyncClient
from runtally.reports.compare import comparison, comparison_json
from runtally.reports.documents import as_markdown, as_text
from runtally.reports.gather import gather_events, gather_run
from runtally.reports.run_json import report_json
from runtally.reports.run_report import run_report
from runtally.reports.run_view import RunView


@click.command()
@run_argument
@format_options("md", "json", "html")
@with_client
async def report(client: AsyncClient, run_id: str, form: str, file: Path | None) -> None:
    """Report what RUN used: by node, model and invocation, and on work that was thrown away."""
    view = await _view(client, run_id, large_outputs=form == "json")
    if form == "html":
        from runtally.reports.html.pages import run_page

        deliver(run_page(view, await gather_events(client.accounting, view.run.run_id)), file)
    else:
        deliver(report_json(view) if form == "json" else as_markdown(run_report(view)), file)


@click.command()
@click.argument("run_ids", metavar="RUN...", nargs=-1, required=True)
@format_options("table", "md", "json")
@with_client
async def compare(
    client: AsyncClient, run_ids: tuple[str, ...], form: str, file: Path | None
) -> None:
    """Set runs side by side. A lower bound counts as unknown, never as cheaper."""
    views = [await _view(client, run_id, large_outputs=False) for run_id in run_ids]
    write = as_markdown if form == "md" else as_text
    deliver(comparison_json(views) if form == "json" else write(comparison(views)), file)


async def _view(client: AsyncClient, run_id: str, *, large_outputs: bool) -> RunView:
    executor = client.services.optional_executor
    return await gather_run(executor, client.accounting, run_id, large_outputs=large_outputs)
