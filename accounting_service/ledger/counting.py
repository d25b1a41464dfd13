"""The figure that counts for a call. Every total, breakdown and budget is built on it."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from accounting_service.ledger.nodes import SESSION, Attempt, Outcome, result_of
from accounting_service.ledger.reports import Report
from accounting_service.ledger.sums import UNKNOWN, Fate, Sum, total_of
from runtally_api.accounting.v1 import events_pb2 as events
from runtally_api.accounting.v1 import usage_pb2 as usage

_UNCERTAIN_STOPS = (events.STOP_REASON_CANCELLED, events.STOP_REASON_LEASE_LOST)


class Figure(Struct, gc=False):
    state: usage.CallState.ValueType
    fate: Fate
    # What counts. Each is of one model and one quarter of an hour, and is marked if it is short.
    lines: Sequence[Report] = ()
    disagreement: str = ""


_NO_CALL = Figure(usage.CALL_STATE_UNSPECIFIED, Fate.OPEN)
_NOT_SENT = Figure(usage.CALL_STATE_NOT_SENT, Fate.OPEN)


def count(attempt: Attempt, last_closed_invocation: int) -> Figure:
    end = attempt.end
    if attempt.start.spends_nothing:
        return _NO_CALL
    if not has_usage(attempt):
        if end.outcome is Outcome.SKIPPED:
            return _NO_CALL
        if end.not_sent:
            return _NOT_SENT

    state, fate = _state(attempt, last_closed_invocation), _fate(attempt, last_closed_invocation)
    lines, exact, disagreement = reported(attempt)
    figure = Figure(
        state, fate, lines if attempt.settled is None else attempt.settled, disagreement
    )
    return figure if exact else as_lower_bound(attempt, figure)


def has_usage(attempt: Attempt) -> bool:
    return bool(attempt.responses or attempt.merged or attempt.aggregate or attempt.settled)


def reported(attempt: Attempt) -> tuple[list[Report], bool, str]:
    """What its own events say: its lines, whether those are all, and any disagreement in them."""
    end, aggregate = attempt.end, attempt.aggregate
    lines = [*attempt.merged, *attempt.responses.values()]
    exact = end.outcome is Outcome.COMPLETED or end.outcome is Outcome.FAILED
    if end.outcome is Outcome.STOPPED:
        exact = end.all_reported
    disagreement = ""
    if aggregate is not None and aggregate.amount.reports:
        lines, disagreement = _reconcile(aggregate, lines)
        exact = exact and not aggregate.amount.short
    elif aggregate is not None:
        lines, exact = lines or [aggregate], False
    elif lines or attempt.start.kind == SESSION:
        exact = exact and end.all_reported
    elif attempt.start.provider:
        # A refusal bills nothing, but an answer always costs something.
        exact = end.outcome is not Outcome.COMPLETED and end.all_reported
    return lines, exact, disagreement


def amount_of(figure: Figure) -> Sum:
    return total_of(line.amount for line in figure.lines)


def as_lower_bound(attempt: Attempt, figure: Figure) -> Figure:
    # Once for each report, so that it makes no difference how the lines were added up.
    lines = [_with_short(line, line.amount.short + line.amount.reports) for line in figure.lines]
    unknown = Report("", attempt.start.model, attempt.started_at, UNKNOWN)
    return replace(figure, lines=lines or [unknown])


def _state(attempt: Attempt, last_closed_invocation: int) -> usage.CallState.ValueType:
    end = attempt.end
    if end.outcome is Outcome.COMPLETED:
        return usage.CALL_STATE_COMPLETED
    if end.outcome is Outcome.FAILED:
        return usage.CALL_STATE_FAILED
    if end.outcome is Outcome.NONE and attempt.invocation > last_closed_invocation:
        return usage.CALL_STATE_RUNNING
    if end.outcome is Outcome.NONE or end.stop_reason in _UNCERTAIN_STOPS:
        return usage.CALL_STATE_UNCERTAIN
    return usage.CALL_STATE_STOPPED


def _fate(attempt: Attempt, last_closed_invocation: int) -> Fate:
    result = result_of(attempt)
    was_lost = result.fate is Fate.OPEN and result.invocation <= last_closed_invocation
    return Fate.FAILED if was_lost else result.fate


def _reconcile(aggregate: Report, responses: list[Report]) -> tuple[list[Report], str]:
    """The aggregate decides. Single responses are priced better, so they stay if they agree."""
    responses = [response for response in responses if response.amount.reports]
    if not responses:
        return [aggregate], ""
    final, seen = aggregate.amount, total_of(response.amount for response in responses)
    differences = [
        f"{leg} is {final_count} against {seen_count}"
        for leg, reported, final_count, seen_count in (
            ("input_tokens", 1, final.input, seen.input),
            ("output_tokens", 1, final.output, seen.output),
            ("cache_read_tokens", final.cache_read_reports, final.cache_read, seen.cache_read),
            ("cache_write_tokens", final.cache_write_reports, final.cache_write, seen.cache_write),
            ("reasoning_tokens", final.reasoning_reports, final.reasoning, seen.reasoning),
        )
        if reported and final_count != seen_count
    ]
    # Whichever side names terms, such as a service tier, knows better what they cost.
    terms = {response.terms for response in responses}
    misses_terms = bool(terms - {None, aggregate.terms}) and final.cost != aggregate.stated_cost
    adds_terms = aggregate.terms is not None and terms == {None}
    priced_as_well = (final.unpriced or not seen.unpriced) and not adds_terms
    if not differences and (misses_terms or priced_as_well):
        return [_with_short(response, 0) for response in responses], ""

    if seen.reports > 1 and aggregate.base_cost is not None:
        # A tier applies to one large request, not to a sum of several.
        rough = replace(final, cost=aggregate.base_cost, roughly_priced=1)
        aggregate = replace(aggregate, amount=rough)
    if misses_terms:
        rough = replace(final, cost=min(aggregate.amount.cost, seen.cost), roughly_priced=1)
        aggregate = replace(aggregate, amount=rough)
    if not differences:
        return [aggregate], ""
    return [aggregate], f"the final usage disagrees with its responses: {', '.join(differences)}"


def _with_short(line: Report, short: int) -> Report:
    return replace(line, amount=replace(line.amount, short=short))
