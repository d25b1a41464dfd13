"""Runs one command, and turns whatever ends it into a message and an exit status."""

from itertools import takewhile

import click

from runtally import garbage
from runtally.cli import exit_status
from runtally.cli.output import emit_json, prepare_streams, tell
from runtally.cli.registry import LazyGroup
from runtally.cli.suspension import handle_ctrl_z
from service_kit.environment import take_secrets
from service_kit.errors import InvalidArgument, RuntallyError
from service_kit.grpc_setup import use_grpc_settings
from service_kit.logs import configure_logging

runtally = click.version_option(package_name="runtally", message="runtally %(version)s")(
    LazyGroup(
        "runtally",
        "Run workflows of coding agents, resume them after a failure, and know what they cost.\n\n"
        "RUN is a run's id, a unique start of it, or `last`.",
    )
)


def run_command(arguments: list[str]) -> int:
    garbage.pause_collecting()
    take_secrets()
    use_grpc_settings()
    prepare_streams()
    handle_ctrl_z()
    status = _run(arguments)
    garbage.collect_new_objects_only()
    return status


def _run(arguments: list[str]) -> int:
    # Read here, because an error in another option comes before click has seen this one.
    as_json = "--json" in takewhile("--".__ne__, arguments)
    try:
        _refuse_undecodable(arguments)
        configure_logging(as_json=False)
        return runtally.main(arguments, "runtally", standalone_mode=False) or exit_status.OK
    except click.ClickException as error:
        error.show()
        message, code, status = error.format_message(), "INVALID_ARGUMENT", exit_status.BAD_USAGE
    except (click.Abort, KeyboardInterrupt):
        message, code, status = "interrupted", "CANCELLED", exit_status.INTERRUPTED
    except RuntallyError as error:
        message, code, status = str(error), error.status, exit_status.of_error(error)
        tell(f"error: {message}")
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        code, status = "FAILED_PRECONDITION", exit_status.BAD_USAGE
        tell(f"error: {message}")
    if as_json:
        emit_json({"error": message, "code": code})
    return status


def _refuse_undecodable(arguments: list[str]) -> None:
    for argument in arguments:
        try:
            argument.encode()
        except UnicodeEncodeError:
            raise InvalidArgument(f"the argument {argument!a} is not valid UTF-8") from None
