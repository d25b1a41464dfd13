"""What commands share: a connected client, and options that mean the same everywhere."""

from __future__ import annotations

import functools
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from runtally import garbage
from runtally.cli.output import warn
from service_kit.errors import FailedPrecondition, NotFound, Unavailable

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from runtally.client import AsyncClient

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
run_argument = click.argument("run_id", metavar="RUN")
db_option = click.option(
    "--db", metavar="URL", help="The database of embedded mode.  [default: RUNTALLY_DB, or SQLite]"
)


def use_client(
    database_url: str | None, work: Callable[[AsyncClient], Awaitable[int | None]]
) -> int | None:
    import asyncio

    from runtally.client import AsyncClient

    async def connect_and_work() -> int | None:
        async with AsyncClient(database_url=database_url, on_warning=warn) as client:
            garbage.collect_new_objects_only()
            with client.services.asking():
                return await work(client)

    return asyncio.run(connect_and_work())


def with_client(command: Callable[..., Awaitable[int | None]]) -> Callable[..., int | None]:
    """Make a command of `async def command(client, ...)`, which may return an exit status."""

    @db_option
    @functools.wraps(command)
    def connected(db: str | None, **parameters: Any) -> int | None:
        return use_client(db, lambda client: command(client, **parameters))

    return connected


def with_executed_run(command: Callable[..., Awaitable[int | None]]) -> Callable[..., int | None]:
    """`with_client` for a RUN that must be the executor's, although `runs` lists others too."""

    @functools.wraps(command)
    async def explained(client: AsyncClient, run_id: str, **parameters: Any) -> int | None:
        from runtally.reports.gather import find_run

        try:
            with client.services.asking():
                return await command(client, run_id, **parameters)
        except NotFound:
            with suppress(FailedPrecondition, Unavailable):  # This needs accounting.
                found, executed = await find_run(client.executor, client.accounting, run_id)
                if not executed:
                    raise NotFound(
                        f"run {found.run.run_id} is only in the ledger, as recorded and imported "
                        "runs are; `show`, `events` and `report` can read it"
                    ) from None
            raise

    return with_client(explained)


def pair(text: str) -> tuple[str, str]:
    """The `type` of a KEY=VALUE parameter."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise click.BadParameter(f"{text!r} is not KEY=VALUE")
    return key, value


def pairs_option(flag: str, name: str, description: str) -> Decorator:
    """A repeated KEY=VALUE option, which the command gets as a dict."""
    return click.option(
        flag, name, metavar="K=V", type=pair, multiple=True, callback=_as_dict, help=description
    )


def _as_dict(
    _: click.Context, __: click.Parameter, pairs: tuple[tuple[str, str], ...]
) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in pairs:
        if key in found:
            raise click.BadParameter(f"{key!r} is given twice")
        found[key] = value
    return found


def budget_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `max_cost` and `max_tokens`, for `runtally.client.budget_limit`."""
    cost = click.option("--max-cost", metavar="USD", help="A limit in dollars, such as 2.50.")
    tokens = click.option(
        "--max-tokens", metavar="N", type=int, help="A limit on input plus output tokens."
    )
    return cost(tokens(command))


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `provider` and `model`."""
    for flag in ("--model", "--provider"):
        option = click.option(flag, default="", metavar="NAME", help="Use it for every model node.")
        command = option(command)
    return command


class Number(click.FloatRange):
    """A range that NaN is outside of."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail(f"{value} is not a number", param, ctx) if math.isnan(number) else number


def complete_workflow(_: click.Context, __: click.Parameter, start: str) -> list[CompletionItem]:
    """The project's workflows by name, or else files."""
    from click.shell_completion import CompletionItem

    from executor_service.workflows.discovery import list_workflows
    from runtally.client.projects import project_root

    names = [entry.name for entry in list_workflows(project_root())]
    matches = [CompletionItem(name) for name in names if name.startswith(start)]
    return matches or [CompletionItem(start, type="file")]
