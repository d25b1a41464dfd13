"""Which reports are of the same response, and which of them is believed."""

from collections.abc import Iterable, Sequence
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from accounting_service.ledger.reports import Report, is_provider_id


class Rank(IntEnum):
    """Who reported a response. It counts where the lowest rank saw it."""

    # An attempt's final usage, which cannot give up one of its responses.
    AGGREGATE = 0
    # A model call whose sender's token has no names, as an executor's.
    MODEL_CALL = 1
    RECORDER = 2
    LOG = 3
    TELEMETRY = 4


class Sighting(Struct, gc=False):
    """A response in one attempt or session. It absorbs the other reports of that response."""

    report: Report
    # Who gave the figure in `report`.
    rank: Rank
    # The provider's ids that it was reported under, which name it everywhere.
    names: tuple[str, ...]
    # These name it within its session too.
    aliases: tuple[str, ...]
    time: int
    # The node that it counts under in a session's run.
    agent: str = ""
    in_log: bool = False
    # That of its run. Set only while it is settled.
    team: str = ""
    # A user's or team's own token sent the figure in `report`.
    is_self_reported: bool = False


def absorb(kept: Sighting, other: Sighting) -> None:
    if (believed := _believed(kept, other)) is not kept:
        own = kept.report
        kept.report = replace(
            believed.report, response_id=own.response_id, time=own.time, session_id=own.session_id
        )
        kept.rank, kept.is_self_reported = believed.rank, believed.is_self_reported
    kept.names += tuple(name for name in other.names if name not in kept.names)
    kept.aliases += other.aliases
    kept.in_log |= other.in_log


def _believed(kept: Sighting, other: Sighting) -> Sighting:
    """A team can raise what an executor saw of an unfinished response. It stays a lower bound."""
    better, worse = (other, kept) if _belief(other) > _belief(kept) else (kept, other)
    if not better.is_self_reported or worse.rank is not Rank.MODEL_CALL or worse.report.voided:
        return better
    claimed, seen = better.report.amount, worse.report.amount
    if claimed.input < seen.input or claimed.output < seen.output or claimed.cost < seen.cost:
        return worse
    return replace(worse, report=replace(better.report, amount=replace(claimed, short=1)))


def _belief(sighting: Sighting) -> tuple[int, ...]:
    amount = sighting.report.amount
    finished = bool(amount.reports and not amount.short)
    rank = -sighting.rank if finished else 0
    # Of several spans of one response, the innermost ends first and is closest to the provider.
    earliness = -sighting.time if finished and sighting.rank is Rank.TELEMETRY else 0
    tokens = amount.input + amount.output
    return not sighting.report.voided, amount.reports, finished, rank, earliness, tokens


def pair(
    known: Sequence[tuple[Sighting, range]], offered: Iterable[Sighting]
) -> tuple[list[tuple[Sighting, Sighting]], list[Sighting]]:
    """Finds the offered responses of a session among the known ones. Returns pairs, and the rest.

    Ids decide where both have one of the same kind. Otherwise responses are paired one to one by
    their counts, within the times that are given with the known one.
    """
    by_id = {name: each for each, _ in known for name in _provider_ids(each)}
    pairs, rest = [], []
    for each in offered:
        same = next((by_id[name] for name in _provider_ids(each) if name in by_id), None)
        if same:
            pairs.append((same, each))
        else:
            rest.append(each)
    rest.sort(key=lambda each: (each.time, each.report.response_id))

    taken = {id(same) for same, _ in pairs}
    by_input: dict[int, list[tuple[Sighting, range]]] = {}
    for each, times in known:
        if id(each) not in taken and each.report.amount.input:
            by_input.setdefault(each.report.amount.input, []).append((each, times))
    # The second round is for a report that was made before its response had finished.
    for output_must_agree in (True, False):
        unpaired = []
        for each in rest:
            amount, kinds = each.report.amount, _kinds_of_id(each)
            candidates = (
                same
                for same, times in by_input.get(amount.input, ())
                if each.time in times
                and id(same) not in taken
                and (same.report.amount.output == amount.output or not output_must_agree)
                and not kinds & _kinds_of_id(same)
            )
            if same := min(candidates, key=lambda same: abs(same.time - each.time), default=None):
                taken.add(id(same))
                pairs.append((same, each))
            else:
                unpaired.append(each)
        rest = unpaired
    return pairs, rest


def _kinds_of_id(sighting: Sighting) -> set[str]:
    return {name[:3] for name in _provider_ids(sighting)}


def _provider_ids(sighting: Sighting) -> list[str]:
    return [*sighting.names, *filter(is_provider_id, sighting.aliases)]
