"""What commands share: a connected client, and options that mean the same everywhere."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import click

from runtally.cli.output import warn

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
run_argument = click.argument("run_id", metavar="RUN")


def with_client(command: Callable[..., Awaitable[int | None]]) -> Callable[..., int | None]:
    """Make a command of `async def command(client, ...)`, which may return an exit status."""

    @click.option(
        "--db",
        metavar="URL",
        help="The embedded services' database.  [default: RUNTALLY_DB, else files in RUNTALLY_HOME]",
    )
    @functools.wraps(command)
    def connected(db: str | None, **parameters: Any) -> int | None:
        import asyncio

        from runtally.client import AsyncClient, translated_errors

        async def connect_and_run() -> int | None:
            async with AsyncClient(database_url=db, on_warning=warn) as client:
                with translated_errors():
                    return await command(client, **parameters)

        return asyncio.run(connect_and_run())

    return connected


def pairs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """The callback of a repeated KEY=VALUE option."""
    found: dict[str, str] = {}
    for text in values:
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"{text!r} is not KEY=VALUE")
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
