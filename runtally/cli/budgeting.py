"""The commands for standing budgets."""

import click

from runtally.cli.options import budget_options, json_option, pair, with_client
from runtally.cli.output import emit, emit_json, tell
from runtally.client import AsyncClient, budget_limit
from runtally.reports.budgets import budget_json, budgets_table, limit_in_words
from runtally.reports.documents import as_text
from runtally.reports.gather import pages
from runtally.reports.tables import Document
from runtally_api.accounting.v1 import budgets_pb2 as pb

_label_argument = click.argument("label", metavar="KEY=VALUE", type=pair)
_period_option = click.option(
    "--per", "--period", "period", type=click.Choice(["day", "month"]), required=True
)


@click.group()
def budget() -> None:
    """Limit what all runs with a label may spend in a day or a month, across all executors."""


@budget.command("set")
@_label_argument
@_period_option
@click.option("--tz", default="UTC", metavar="ZONE", help="Where days begin.  [default: UTC]")
@budget_options
@with_client
async def set_budget(
    client: AsyncClient,
    label: tuple[str, str],
    period: str,
    tz: str,
    max_cost: str | None,
    max_tokens: int | None,
) -> None:
    """Create or replace the budget of a label. With KEY=*, each value gets the limit to itself."""
    limit = budget_limit(max_cost, max_tokens)
    if limit is None:
        raise click.UsageError("give --max-cost, --max-tokens or both")
    standing = pb.StandingBudget(
        label_key=label[0], label_value=label[1], period=period, time_zone=tz, limit=limit
    )
    await client.accounting.SetBudget(pb.SetBudgetRequest(budget=standing))
    who = f"Each {label[0]}" if label[1] == "*" else f"Runs labelled {'='.join(label)}"
    tell(f"{who} may spend {limit_in_words(limit)} a {period} ({tz}).")


@budget.command("list")
@json_option
@with_client
async def list_budgets(client: AsyncClient, as_json: bool) -> None:
    """List the budgets, with what is spent in the current period."""
    listed = await pages(client.accounting.ListBudgets, pb.ListBudgetsRequest())
    statuses = [status for page in listed for status in page.budgets]
    if as_json:
        emit_json([budget_json(status) for status in statuses])
    else:
        title = "Standing budgets" if statuses else "No standing budgets."
        emit(as_text(Document(title, [], [budgets_table(statuses)], [])))


@budget.command("delete")
@_label_argument
@_period_option
@with_client
async def delete_budget(client: AsyncClient, label: tuple[str, str], period: str) -> None:
    """Remove the budget of a label."""
    request = pb.DeleteBudgetRequest(label_key=label[0], label_value=label[1], period=period)
    await client.accounting.DeleteBudget(request)
    tell(f"Runs labelled {'='.join(label)} no longer have a budget for each {period}.")
