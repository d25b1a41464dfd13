"""The commands that show what a run has changed and made."""

import codecs
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import click

from runtally.cli.options import json_option, run_argument, with_executed_run
from runtally.cli.output import emit, emit_bytes, emit_json, tell, warn
from runtally.client import AsyncClient
from runtally.reports.changes import changes_in_words, changes_json
from runtally.reports.plain_text import aligned, one_line, printable
from runtally_api.executor.v1.executor_pb2 import ReadArtifactsRequest, ReadChangesRequest
from service_kit.errors import FailedPrecondition

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command()
@run_argument
@click.argument("node", default="", metavar="[NODE]")
@click.option("--stat", is_flag=True, help="List the changed files instead.")
@click.option("--binary", is_flag=True, help="Include binary files' contents, for `git apply`.")
@json_option
@with_executed_run
async def diff(
    client: AsyncClient, run_id: str, node: str, stat: bool, binary: bool, as_json: bool
) -> None:
    """Print what RUN, or one of its nodes, changed in its checkout, whether committed or not."""
    request = ReadChangesRequest(run_id=run_id, node_id=node, summary_only=stat, binary=binary)
    first, *parts = [part async for part in client.executor.ReadChanges(request)]
    summary, patch = first.summary, b"".join(part.patch for part in parts)
    if summary.nodes_beside:
        warn(one_line(f"this includes what {', '.join(summary.nodes_beside)} changed meanwhile"))
    if as_json:
        emit_json(
            changes_json(summary) | {"patch": None if stat else patch.decode(errors="replace")}
        )
    elif stat:
        rows = [
            (
                f"{file.renamed_from} => {file.path}" if file.renamed_from else file.path,
                "binary" if file.binary else f"+{file.added_lines} -{file.removed_lines}",
            )
            for file in summary.files
        ]
        emit("\n".join([*aligned(rows), changes_in_words(summary)]))
    elif not patch:
        tell("No file was changed.")
    elif sys.stdout.isatty():
        for line in printable(patch.decode(errors="replace")).removesuffix("\n").split("\n"):
            click.secho(line, fg=_COLOURS.get(line[:1]), color=not os.environ.get("NO_COLOR"))
    else:
        emit_bytes(patch)


@click.command()
@run_argument
@click.argument("path", default="", metavar="[PATH]")
@click.option(
    "-o",
    "--output",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Copy them into this folder.",
)
@json_option
@with_executed_run
async def artifacts(
    client: AsyncClient, run_id: str, path: str, folder: Path | None, as_json: bool
) -> None:
    """List the files in RUN's $ARTIFACTS_DIR, print the one at PATH, or copy them here."""
    request = ReadArtifactsRequest(run_id=run_id, path=path, names_only=True)
    sizes = {part.path: part.size_bytes async for part in client.executor.ReadArtifacts(request)}
    request.names_only = False
    if folder:
        await _copy(client, request, folder)
    if as_json:
        emit_json([{"path": name, "size_bytes": size} for name, size in sizes.items()])
    elif folder:
        emit(one_line(f"Copied {len(sizes):,} file{'s' * (len(sizes) != 1)} to {folder}."))
    elif str(Path(path)) in sizes:
        await _print(client, request)
    else:
        rows = [(name, f"{size:,} bytes") for name, size in sizes.items()]
        emit("\n".join(aligned(rows)) or "The run has no artifacts.")


async def _print(client: AsyncClient, request: ReadArtifactsRequest) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    async for part in client.executor.ReadArtifacts(request):
        if sys.stdout.isatty():
            emit(decoder.decode(part.content), end="")
        else:
            emit_bytes(part.content)


async def _copy(client: AsyncClient, request: ReadArtifactsRequest, folder: Path) -> None:
    with ExitStack() as open_file:
        async for part in client.executor.ReadArtifacts(request):
            if part.path:
                open_file.close()
                target = (folder / part.path).resolve()
                if not target.is_relative_to(folder.resolve()):
                    raise FailedPrecondition(f"the artifact {part.path!r} lies outside {folder}")
                target.parent.mkdir(parents=True, exist_ok=True)
                file = open_file.enter_context(target.open("wb"))
            file.write(part.content)
