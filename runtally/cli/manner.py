"""How a command follows the run that it has set going, and the options that choose it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from runtally.cli.options import (
    json_option,
)
from runtally.cli.output import reserve_stdout
from runtally.client.connections import service_addresses
from service_kit.errors import FailedPrecondition

no_wait_option = click.option(
    "--no-wait", is_flag=True, help="Leave when the run pauses for a time, an event or a quota."
)


@dataclass(frozen=True)
class Manner:
    as_json: bool
    quiet: bool = False
    detach: bool = False
    no_wait: bool = False


def manner_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags that `choose_manner` takes."""
    detach = click.option("--detach", is_flag=True, help="Return, and let the run go on.")
    quiet = click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
    return detach(no_wait_option(quiet(json_option(command))))


def choose_manner(as_json: bool, quiet: bool, detach: bool, no_wait: bool) -> Manner:
    """Also refuses what would fail once the run was going, and keeps nodes' prints off stdout."""
    if detach and no_wait:
        raise click.UsageError("a detached run is seen through its waits; leave out --no-wait")
    if len(service_addresses()) == 1:
        raise FailedPrecondition("set both RUNTALLY_EXECUTOR and RUNTALLY_ACCOUNTING, or neither")
    reserve_stdout()
    return Manner(as_json, quiet, detach, no_wait)
