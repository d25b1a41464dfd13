"""Where the totals that Archon recorded for a run differ from the sum of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from runtally.importers.archon_source import Json, SourceRun
from runtally.reports import figures
from runtally.reports.tables import Table
from runtally_api.accounting.v1.usage_pb2 import Totals

# Archon adds costs up as floats.
_ROUNDING_USD = Decimal("0.000001")


@dataclass(frozen=True)
class Difference:
    run: SourceRun
    recorded: Totals
    usage: Totals
    # "tokens", "cost" or both.
    differs_in: list[str]

    @property
    def only_in_price(self) -> bool:
        """The same tokens, of which Archon kept the provider's own idea of the cost."""
        return self.differs_in == ["cost"] and self.recorded.HasField("input_tokens")


def difference(run: SourceRun, usage: Totals) -> Difference | None:
    recorded = _recorded_totals(run.metadata)
    differs_in = []
    if (recorded.input_tokens, recorded.output_tokens) != (usage.input_tokens, usage.output_tokens):
        differs_in.append("tokens")
    theirs, ours = figures.cost_of(recorded), figures.cost_of(usage)
    if theirs is not None and ours is not None and abs(ours - theirs) > _ROUNDING_USD:
        differs_in.append("cost")
    return Difference(run, recorded, usage, differs_in) if differs_in else None


def differences_table(differences: Sequence[Difference]) -> Table:
    rows = [
        [
            found.run.id,
            found.run.workflow,
            " and ".join(found.differs_in),
            figures.usage_line(found.recorded),
            figures.usage_line(found.usage),
        ]
        for found in differences
    ]
    headers = ["Run", "Workflow", "Differs in", "Archon recorded", "Counted here"]
    return Table("Runs whose totals differ", headers, rows)


def difference_json(found: Difference) -> Json:
    recorded = figures.totals_json(found.recorded) or {}
    return {
        "run_id": found.run.id,
        "workflow": found.run.workflow,
        "differs_in": found.differs_in,
        "recorded": {key: recorded[key] for key in ("input_tokens", "output_tokens", "cost_usd")},
        "usage": figures.totals_json(found.usage),
    }


def _recorded_totals(metadata: Json) -> Totals:
    def amount(key: str) -> int | float | None:
        value = metadata.get(key)
        return value if isinstance(value, int | float) and 0 <= value <= 2**53 else None

    inputs, outputs, cost = map(amount, ("total_tokens_in", "total_tokens_out", "total_cost_usd"))
    return Totals(
        input_tokens=None if inputs is None else int(inputs),
        output_tokens=None if outputs is None else int(outputs),
        cost_usd=None if cost is None else f"{Decimal(f'{cost:.12g}'):f}",
        complete=True,
        cost_complete=True,
    )
