"""The commands that import other tools' runs."""

import click

from runtally.cli.exit_status import FAILED
from runtally.cli.options import json_option, with_client
from runtally.cli.output import emit, emit_json, warn
from runtally.client import AsyncClient
from runtally.importers.archon import import_archon
from runtally.importers.differences import difference_json, differences_table
from runtally.reports.documents import as_text
from runtally.reports.tables import Document

_MOST_WARNINGS = 10
_WHY_THEY_DIFFER = (
    "The totals that Archon recorded differ from the sum of its rows for the runs above. It counts "
    "a resumed sub-run again in its parent, and stores no total for a run that was killed."
)


@click.group("import")
def import_() -> None:
    """Import the runs of another tool into the ledger."""


@import_.command()
@click.argument("source", metavar="DB", type=click.Path())
@json_option
@with_client
async def archon(client: AsyncClient, source: str, as_json: bool) -> int:
    """Import Archon's runs from DB: a SQLite file, or a PostgreSQL URL.

    DB is only read. Importing again adds what is new, and counts nothing twice.
    """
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
    return FAILED if result.refusals else 0
