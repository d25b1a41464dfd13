"""`budget.max_work_units`: how many attempts a run may start, over all its invocations."""

from collections.abc import Iterable

from msgspec.structs import replace

from executor_service.graph.outcomes import Stopped, StopReason
from executor_service.graph.recovery import AttemptNote, Recorded


class WorkUnits:
    """Each attempt is recorded with its number, so the highest on record says how many are used."""

    def __init__(self, limit: int | None, records: Iterable[Recorded]) -> None:
        self._limit = limit
        started = (record.last_sent for record in records) if limit else ()
        self._used = max((record.note.unit for record in started if record), default=0)

    def number(self, note: AttemptNote) -> AttemptNote:
        """The note of the next attempt."""
        if self._limit is None:
            return note
        self._used += 1
        return replace(note, unit=self._used)

    def refusal(self, note: AttemptNote) -> Stopped | None:
        if self._limit is None or note.unit <= self._limit:
            return None
        detail = (
            f"the run has used its budget of {self._limit} work units; "
            "raise `budget.max_work_units` and resume with --reload"
        )
        return Stopped(StopReason.BUDGET, detail)
