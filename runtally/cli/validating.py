"""The commands that check workflow files, and help editors to."""

from pathlib import Path

import click
from msgspec.structs import asdict

from executor_service.workflows.discovery import Listed, list_workflows
from executor_service.workflows.loader import load_workflow
from runtally.cli import exit_status
from runtally.cli.options import complete_workflow, json_option, model_options
from runtally.cli.output import emit, emit_json
from runtally.client.projects import project_root, read_workflow
from runtally.reports.plain_text import aligned, one_line, printable
from service_kit.errors import InvalidArgument, NotFound


@click.command()
@click.argument("workflows", metavar="[WORKFLOW]...", nargs=-1, shell_complete=complete_workflow)
@model_options
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@json_option
def validate(
    workflows: tuple[str, ...], provider: str, model: str, strict: bool, as_json: bool
) -> int:
    """Check the given workflows, or all of the project's. Exit status 2 if one does not load."""
    checked = [_check(one, provider, model) for one in workflows] or _all(provider, model)
    if as_json:
        emit_json([_json(entry) for entry in checked])
    else:
        emit("\n".join(line for entry in checked for line in _lines(entry)))
    failed = any(entry.error or (strict and entry.warnings) for entry in checked)
    return exit_status.BAD_USAGE if failed else exit_status.OK


@click.command()
@json_option
def workflows(as_json: bool) -> None:
    """List the workflows that can be run by name from here."""
    found = _all()
    if as_json:
        emit_json([_json(entry) for entry in found])
        return
    rows = [
        (entry.name, "does not load; see `runtally validate`" if entry.error else _gist(entry))
        for entry in found
    ]
    emit("\n".join(aligned(rows)))


@click.command()
def schema() -> None:
    """Print the JSON Schema of workflow files, for an editor."""
    from executor_service.workflows.schema import schema_text

    emit(schema_text(), end="")


def _all(provider: str = "", model: str = "") -> list[Listed]:
    project = project_root()
    if found := list_workflows(project, provider=provider, model=model):
        return found
    raise NotFound(
        f"{project} has no workflows in .runtally/workflows or .archon/workflows; "
        "`runtally init` writes one"
    )


def _check(workflow: str, provider: str, model: str) -> Listed:
    path = Path(workflow)
    try:
        source = read_workflow(workflow)
        path = Path(source.workflow)
        loaded = load_workflow(source.files, source.workflow, provider=provider, model=model)
    except InvalidArgument as error:
        return Listed(workflow, path, error=str(error))
    return Listed(loaded.name, path, loaded.description, warnings=loaded.warnings)


def _gist(entry: Listed) -> str:
    return one_line(entry.description.strip().partition("\n")[0], 60)


def _json(entry: Listed) -> dict[str, object]:
    known = {"path": str(entry.path), "valid": not entry.error, "error": entry.error or None}
    return asdict(entry) | known


def _lines(entry: Listed) -> list[str]:
    details = [*entry.error.splitlines(), *(f"warning: {text}" for text in entry.warnings)]
    verdict = one_line(f"{entry.name}: {'invalid' if entry.error else 'valid'}")
    return [verdict, *(f"  {printable(detail)}" for detail in details)]
