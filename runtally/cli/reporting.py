"""The commands that report on runs."""

from pathlib import Path

import click

from runtally.cli.formats import deliver, format_options
from runtally.cli.options import run_argument, with_client
from runtally.client import AsyncClient
from runtally.reports.compare import comparison, comparison_json
from runtally.reports.documents import as_markdown, as_text
from runtally.reports.gather import gather_for_comparison, gather_run
from runtally.reports.history import gather_history
from runtally.reports.run_json import report_json
from runtally.reports.run_report import run_report


@click.command()
@run_argument
@format_options("md", "json", "html")
@with_client
async def report(client: AsyncClient, run_id: str, form: str, file: Path | None) -> None:
    """Report what RUN used: by node, model and invocation, and on work that was thrown away."""
    executor = client.services.optional_executor
    view = await gather_run(executor, client.accounting, run_id, large_outputs=form != "md")
    if form == "json":
        deliver(report_json(view), file)
        return
    history = await gather_history(client.accounting, view, every_sub_run=True)
    if form == "html":
        from runtally.reports.html.pages import run_page

        deliver(run_page(view, history), file)
    else:
        deliver(as_markdown(run_report(view, history)), file)


@click.command()
@click.argument("run_ids", metavar="RUN...", nargs=-1, required=True)
@format_options("table", "md", "json")
@with_client
async def compare(
    client: AsyncClient, run_ids: tuple[str, ...], form: str, file: Path | None
) -> None:
    """Set runs side by side. A lower bound counts as unknown, never as cheaper."""
    executor = client.services.optional_executor
    views = [await gather_for_comparison(executor, client.accounting, name) for name in run_ids]
    write = as_markdown if form == "md" else as_text
    deliver(comparison_json(views) if form == "json" else write(comparison(views)), file)
