"""The options of commands that write a report, and where the report goes."""

from itertools import chain
from pathlib import Path
from typing import Any

import click

from runtally.cli.options import Decorator
from runtally.cli.output import emit_parts, indented_json, tell
from service_kit.errors import ResourceExhausted

_SUFFIXES = {".md": "md", ".json": "json", ".html": "html", ".htm": "html", ".csv": "csv"}


def format_options(*formats: str) -> Decorator:
    """Adds `form` and `file`. The first format is the default."""

    def choose(context: click.Context, _: click.Parameter, given: str | None) -> str:
        if context.params.pop("as_json"):
            if given not in (None, "json"):
                raise click.BadParameter(f"{given!r} contradicts --json")
            return "json"
        file = context.params["file"]
        implied = _SUFFIXES.get(file.suffix.lower(), "") if file else ""
        if not given and implied and implied not in formats:
            raise click.UsageError(f"{file} implies {implied}; this writes {', '.join(formats)}")
        return given or implied or formats[0]

    # The two eager options are read before --format, which depends on them.
    as_json = click.option("--json", "as_json", is_flag=True, is_eager=True, help="--format json.")
    file = click.option(
        "-o",
        "--output",
        "file",
        type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
        is_eager=True,
        help="Write to this file. Its suffix implies the format.",
    )
    form = click.option(
        "--format",
        "form",
        type=click.Choice(formats),
        callback=choose,
        help=f"[default: {formats[0]}]",
    )
    return lambda command: form(as_json(file(command)))


def deliver(report: str | dict[str, Any], file: Path | None) -> None:
    body = [report.removesuffix("\n")] if isinstance(report, str) else indented_json(report)
    parts = chain(body, "\n")
    if file is None or file == Path("-"):
        emit_parts(parts)
        return
    stream = file.open("w", encoding="utf-8")
    try:
        with stream:
            stream.writelines(parts)
    except OSError as error:
        raise ResourceExhausted(f"cannot write to {file}: {error.strerror}") from None
    tell(f"Wrote {file}")
