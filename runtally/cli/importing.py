"""The commands that import other tools' sessions and runs."""

import asyncio
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from runtally.cli.exit_status import FAILED, OK
from runtally.cli.options import json_option, with_client
from runtally.cli.output import emit, emit_json, tell, warn
from runtally.client import AsyncClient, rpc_errors
from runtally.importers.sessions.files import AGENTS, Agent, find_sessions
from runtally.importers.sessions.folders import import_folder, warn_of_problems
from runtally.importers.sessions.sending import Imported
from runtally.reports.documents import as_text
from runtally.reports.spend import gather_spend, limit_lines, spend_report
from runtally.reports.tables import Document
from runtally_api.accounting.v1.spend_pb2 import Filter, GetSpendRequest, ListLimitsRequest
from service_kit.errors import NotFound, PermissionDenied
from service_kit.home import typed_path

_MOST_WARNINGS = 10
_NO_USAGE_OF_THEIR_OWN = (
    "They have no usage of their own. What a run spent in a session counts once, in that run: "
    "see `runtally spend --by workflow`."
)
_WHY_THEY_DIFFER = (
    "The totals that Archon recorded differ from the sum of its rows for the runs above. It counts "
    "a resumed sub-run again in its parent, and stores no total for a run that was killed."
)


@click.group("import")
def import_() -> None:
    """Import the sessions or runs of another tool into the ledger."""


def _add_session_command(agent: Agent) -> None:
    @import_.command(
        agent.name,
        help=f"Import the usage in {agent.title}'s session logs.\n\n"
        f"DIR defaults to {agent.home_variable}, or else ~/.{agent.name}. It is only read, and no "
        "prompt or output is stored. Importing again adds what is new, and counts nothing twice.",
    )
    @click.argument("typed", metavar="[DIR]", type=click.Path(), required=False)
    @click.option("--once", is_flag=True, help="Do not have `spend` take in new sessions from DIR.")
    @json_option
    @with_client
    async def command(client: AsyncClient, typed: str | None, once: bool, as_json: bool) -> int:
        folder = await asyncio.to_thread(_folder_of_logs, agent, typed, once)
        progress = _ProgressLine()
        try:
            result = await import_folder(
                client, agent, folder, follow=not once, on_progress=progress.show
            )
        finally:
            progress.clear()
        warn_of_problems(result, warn)
        followed = client.embedded and not once
        if as_json:
            emit_json(_import_json(folder, result, followed))
        else:
            emit(_import_in_words(agent, folder, result, followed))
            if result.sessions:
                await _show_spend(client, agent)
        return FAILED if result.refusals else OK


for _agent in AGENTS.values():
    _add_session_command(_agent)


def _folder_of_logs(agent: Agent, typed: str | None, once: bool) -> Path:
    if typed == "":
        raise click.UsageError("DIR is empty")
    folder = typed_path(typed, "DIR") if typed else agent.default_folder()
    if not folder.is_dir():
        fault = "is not a folder" if folder.exists() else "does not exist"
        raise NotFound(
            f"{folder} {fault}; name the folder of {agent.title}'s logs, as in "
            f"`runtally import {agent.name} DIR`"
        )
    # A mistaken DIR would be searched again by every `spend`.
    if typed and not once and not find_sessions(agent, folder, problems := list[str]()):
        raise NotFound("; ".join([f"{folder} has no logs of {agent.title}", *problems[:1]]))
    return folder.resolve()


class _ProgressLine:
    """Silent for a quick import. A terminal gets one line that changes, and a file a few lines."""

    def __init__(self) -> None:
        self._in_place = os.isatty(2)
        self._due = time.monotonic() + (0.2 if self._in_place else 1)
        self._shown = ""

    def show(self, state: Imported) -> None:
        text = f"Read {_megabytes(state.read_bytes)} of {_megabytes(state.new_bytes)}"
        text = "Waiting for another import of this folder" if state.waiting else text
        if text != self._shown and time.monotonic() >= self._due:
            if self._in_place:
                print(f"\r{text:{len(self._shown)}}", end="", file=sys.stderr, flush=True)
            else:
                tell(text)
                self._due = time.monotonic() + 2
            self._shown = text

    def clear(self) -> None:
        if self._in_place and self._shown:
            print(f"\r{'':{len(self._shown)}}\r", end="", file=sys.stderr, flush=True)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def _import_json(folder: Path, result: Imported, followed: bool) -> dict[str, object]:
    return {
        "folder": str(folder),
        "followed": followed,
        "sessions": result.sessions,
        "changed_sessions": result.changed_sessions,
        "new_bytes": result.new_bytes,
        "problems": result.problems,
        "refused_events": len(result.refusals),
    }


def _import_in_words(agent: Agent, folder: Path, result: Imported, followed: bool) -> str:
    found = f"{agent.title} sessions in {folder}: {result.sessions:,}"
    changed = f", of which {result.changed_sessions:,} new or changed" if result.sessions else ""
    later = " From now on `runtally spend` takes in what is new there." if followed else ""
    return f"{found}{changed}.{later}"


async def _show_spend(client: AsyncClient, agent: Agent) -> None:
    request = GetSpendRequest(by="model", where=[Filter(key="source", value=agent.source)])
    # A token may be good for recording and nothing else.
    with suppress(PermissionDenied), rpc_errors():
        spend = await gather_spend(client.accounting, request)
        limits = (await client.accounting.ListLimits(ListLimitsRequest())).limits
        own_limits = [limit for limit in limits if limit.source == agent.source]
        notes = limit_lines(own_limits)
        if spend.rows:
            emit(f"\n{as_text(spend_report(request, spend, notes))}")
        else:
            emit("\n".join([_NO_USAGE_OF_THEIR_OWN, *notes]))


@import_.command()
@click.argument("source", metavar="DB", type=click.Path())
@json_option
@with_client
async def archon(client: AsyncClient, source: str, as_json: bool) -> int:
    """Import Archon's runs from DB: a SQLite file, or a PostgreSQL URL.

    DB is only read. Importing again adds what is new, and counts nothing twice.
    """
    from runtally.importers.archon import import_archon
    from runtally.importers.differences import difference_json, differences_table

    result = await import_archon(client.accounting, source)
    for reason in result.refusals[:_MOST_WARNINGS]:
        warn(f"accounting refused an event: {reason}")
    counts = {
        "runs": result.runs,
        "changed_runs": result.changed_runs,
        "new_events": result.new_events - len(result.refusals),
        "refused_events": len(result.refusals),
        "malformed_rows": result.malformed_rows,
    }
    miscounted = [found for found in result.differences if not found.only_in_price]
    repriced = [found for found in result.differences if found.only_in_price]
    if as_json:
        lists = {"differences": miscounted, "priced_differently": repriced}
        emit_json(counts | {name: list(map(difference_json, runs)) for name, runs in lists.items()})
    else:
        facts = [(name.replace("_", " "), f"{count:,}") for name, count in counts.items()]
        notes = [_WHY_THEY_DIFFER] if miscounted else []
        if repriced:
            notes.append(
                f"Runs that differ only in cost: {len(repriced):,} (--json lists them). "
                "Archon keeps the provider's figure; runtally prices the tokens, "
                "and marks them as a lower bound where that figure shows that some are missing."
            )
        table = differences_table(miscounted)
        emit(as_text(Document("Imported from Archon", facts, [table], notes)))
    return FAILED if result.refusals else OK
