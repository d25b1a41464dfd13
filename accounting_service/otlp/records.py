"""A log record or a span, in the same form whichever encoding it came in."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from hashlib import blake2b
from math import nan

from accounting_service.ledger.names import tidy_name

_LABELS = ("team", "department", "cost_center")
_LABEL_PREFIX = "runtally.label."
_MAX_LABELS = 16

# Arrays, maps and bytes are never usage, so they are dropped as a request is decoded.
Scalar = str | int | float | bool


class Attributes(dict[str, Scalar]):
    def text(self, *names: str) -> str:
        """The first of these that is not empty, cut to the length of a name."""
        values = (self[name] for name in names if self.get(name, "") != "")
        return tidy_name(str(next(values, "")))

    def count(self, *names: str) -> float | None:
        """The first of these that is present. The ledger leaves out NaN, and says so."""
        value = next((self[name] for name in names if name in self), None)
        if value is None:
            return None
        try:
            return nan if isinstance(value, bool) else float(value)
        except (ValueError, OverflowError):
            return nan


class Resource(Attributes):
    """Describes the program that sent a group of records."""

    @cached_property
    def labels(self) -> dict[str, str]:
        names = [name for name in self if name in _LABELS or name.startswith(_LABEL_PREFIX)]
        return {
            tidy_name(name.removeprefix(_LABEL_PREFIX)): self.text(name)
            for name in names[:_MAX_LABELS]
        }


@dataclass(slots=True)
class Record:
    resource: Resource
    # The name of the library that wrote it.
    scope: str
    # A span's name, or a log record's event name.
    name: str
    attributes: Attributes
    # Nanoseconds since 1970, or 0. For a span it is the end.
    time: int
    # The rest are set on spans only. Ids are in hex.
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    start_time: int = 0
    failed: bool = False

    @property
    def microseconds(self) -> int:
        """When it happened. Codex gives that only as an attribute."""
        try:
            stated = datetime.fromisoformat(self.attributes.text("event.timestamp"))
        except ValueError:
            return self.time // 1000
        return round(stated.timestamp() * 1e6) if stated.tzinfo else self.time // 1000

    def digest(self, *counts: float | None) -> str:
        """Stands in for an id. It is the same each time that the record is sent."""
        facts = (self.time, self.microseconds, counts)
        return blake2b(repr(facts).encode(), digest_size=12).hexdigest()
