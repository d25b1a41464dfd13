"""Imports Archon's runs. A second import adds only what the source has gained since."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from accounting_service.ledger.names import check_run_id
from runtally.client.events import BATCH_BYTES, BATCH_EVENTS, send
from runtally.importers.archon_events import LABEL_KEY, LABEL_VALUE, Translator
from runtally.importers.archon_source import Json, SourceRun, open_source
from runtally.importers.differences import Difference, difference
from runtally.reports.gather import gather_events, pages
from runtally_api.accounting.v1.accounting_pb2 import ListRecordedRunsRequest
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import Totals
from service_kit.errors import InvalidArgument

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub


@dataclass
class ImportResult:
    runs: int = 0
    changed_runs: int = 0
    new_events: int = 0
    malformed_rows: int = 0
    # Why accounting refused each event that it did.
    refusals: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)


async def import_archon(accounting: AccountingServiceAsyncStub, location: str) -> ImportResult:
    result = ImportResult()
    batch: list[Event] = []
    size = 0
    imported = await _imported_totals(accounting)
    with open_source(location) as source:
        listed = source.runs()
        runs = [run for run in listed if _has_usable_ids(run)]
        result.runs, result.malformed_rows = len(runs), len(listed) - len(runs)
        children: dict[str, set[str]] = defaultdict(set)
        for run in runs:
            children[run.parent_id].add(run.id)
        for run in runs:
            translator = Translator(run, children[run.id], _whole_output)
            stored = await gather_events(accounting, run.id) if run.id in imported else []
            before = result.new_events
            for event in _new_events(translator.facts(source.rows(run.id)), stored):
                result.new_events += 1
                batch.append(event)
                size += event.ByteSize()
                if len(batch) >= BATCH_EVENTS or size > BATCH_BYTES:
                    result.refusals += await send(accounting, batch)
                    batch, size = [], 0
            result.changed_runs += result.new_events > before
            result.malformed_rows += translator.malformed_rows
    if batch:
        result.refusals += await send(accounting, batch)
    imported = await _imported_totals(accounting)
    for run in runs:
        if run.id in imported and (found := difference(run, imported[run.id])):
            result.differences.append(found)
    return result


async def _imported_totals(accounting: AccountingServiceAsyncStub) -> dict[str, Totals]:
    request = ListRecordedRunsRequest(
        label_key=LABEL_KEY, label_value=LABEL_VALUE, include_sub_runs=True, page_size=1000
    )
    listed = await pages(accounting.ListRecordedRuns, request)
    return {run.run_id: run.usage for page in listed for run in page.runs}


def _new_events(facts: Iterable[list[Event]], stored: list[Event]) -> Iterator[Event]:
    """Numbers the facts that accounting lacks, after the events that it has.

    Archon changes a run's status in place, so numbering from the source alone would give a
    grown run's events other identities than they had last time.
    """
    # An import that was interrupted inside an output sends the same chunks again.
    while stored and stored[-1].HasField("output_chunk"):
        stored.pop()
    known = set(map(_meaning, stored))
    last = Counter({event.invocation: event.sequence for event in stored})
    for fact in facts:
        if (meaning := _meaning(fact[-1])) not in known:
            known.add(meaning)
            for event in fact:
                last[event.invocation] += 1
                event.sequence = last[event.invocation]
                yield event


def _meaning(event: Event) -> tuple[object, ...]:
    attempt = event.invocation, event.node_id, event.iteration, event.attempt
    return *attempt, event.WhichOneof("payload"), event.invocation_ended.status


def _has_usable_ids(run: SourceRun) -> bool:
    try:
        check_run_id(run.id)
        check_run_id(run.parent_id or run.id)
    except InvalidArgument:
        return False
    return True


def _whole_output(data: Json) -> str:
    """Archon clips long shell output, and keeps the whole of it in a file."""
    spill, output = data.get("node_output_spill_path"), data.get("node_output")
    # A database must not be able to name any file at all.
    if isinstance(spill, str) and spill.endswith(".nodeoutput"):
        with suppress(OSError, ValueError):
            path = Path(spill)
            plain = path.is_file() and not path.is_symlink()
            if plain and path.stat().st_size == data.get("node_output_original_bytes"):
                return path.read_bytes().decode(errors="replace")
    return output if isinstance(output, str) else ""
