"""Runs one command, and turns whatever ends it into a message and an exit status."""

import os
import sys
from itertools import takewhile
from typing import NoReturn

import click

from runtally.cli.output import emit_json, tell
from runtally.cli.registry import LazyGroup
from service_kit.errors import RuntallyError

FAILED = 1
BAD_USAGE = 2
PAUSED = 3
INTERRUPTED = 130
BROKEN_PIPE = 141

# Errors that the same command may get past later. All others need a different command.
_NOT_THE_CALLERS = {"UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN"}

runtally = click.version_option(package_name="runtally", message="runtally %(version)s")(
    LazyGroup(
        "runtally",
        "Run workflows of coding agents, resume them after a failure, and know what they cost.\n\n"
        "RUN is a run's id, a unique start of it, or `last`.",
    )
)


def main() -> NoReturn:
    try:
        status = _run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        os._exit(BROKEN_PIPE)
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    # Read here, because an error in another option comes before click has seen this one.
    as_json = "--json" in takewhile("--".__ne__, arguments)
    try:
        return runtally.main(arguments, "runtally", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        message, code, status = error.format_message(), "INVALID_ARGUMENT", BAD_USAGE
    except click.Abort:
        message, code, status = "interrupted", "CANCELLED", INTERRUPTED
    except RuntallyError as error:
        message, code = str(error), error.status
        status = FAILED if code in _NOT_THE_CALLERS else BAD_USAGE
        tell(f"error: {message}")
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        code, status = "FAILED_PRECONDITION", BAD_USAGE
        tell(f"error: {message}")
    if as_json:
        emit_json({"error": message, "code": code})
    return status
