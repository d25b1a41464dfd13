"""CheckBudget, and the RPCs that manage standing budgets."""

from collections.abc import Iterator, Sequence

from sqlalchemy import Connection

from accounting_service.ledger import budgets as rules
from accounting_service.ledger.budgets import Limit, Standing, read_limit, read_usd
from accounting_service.ledger.money import format_usd
from accounting_service.ledger.names import check_node, check_run_id, tidy_name
from accounting_service.ledger.periods import zone_named
from accounting_service.ledger.runs import (
    Run,
    Spent,
    last_closed_invocation,
    spent_by,
    spent_by_all,
    tidy_labels,
)
from accounting_service.ledger.sums import NOTHING, Fate, Sum, to_totals
from accounting_service.prices.book import PriceBook
from accounting_service.rpc import actions
from accounting_service.store import budgets, nodes, runs, trees
from accounting_service.store.budgets import EACH, AttemptKey, LabelBudget
from runtally_api.accounting.v1 import budgets_pb2 as pb
from service_kit import bulk
from service_kit.callers import Caller
from service_kit.errors import InvalidArgument, NotFound
from service_kit.paging import decode_page_token, fill_page, page_size

MAX_UNPRICED_CALLS = 100
MAX_BATCH = 100

_NO_LIMIT = Limit(None, None)
_RAISE_FOR_RUN = "resume the run with a higher --max-cost or --max-tokens"
_RAISE_FOR_SUB_RUN = "raise `budget` in the sub-run's workflow, and resume with --reload"


def reserves(request: pb.CheckBudgetRequest) -> bool:
    """Whether `check` needs a transaction that writes."""
    return request.call.HasField("reserve_usd") and bool(request.budgets or request.labels)


def check(
    connection: Connection, request: pb.CheckBudgetRequest, prices: PriceBook, now: int
) -> pb.CheckBudgetResponse:
    run_id, call = check_run_id(request.run_id), request.call
    key = _key_of(run_id, call) if call.HasField("reserve_usd") else None
    reserve = read_usd("reserve_usd", call.reserve_usd) if key else 0
    of_runs = [(check_run_id(each.run_id), read_limit(each.limit)) for each in request.budgets]
    of_runs = [(owner, limit) for owner, limit in of_runs if limit != _NO_LIMIT]
    of_labels = budgets.of_labels(connection, tidy_labels(request.labels))
    in_dollars = sorted(
        {budgets.scope_of_run(owner) for owner, limit in of_runs if limit.max_cost is not None}
        | {budget.scope for budget in of_labels if budget.limit.max_cost is not None}
    )

    # Holds are read before spend. A call that ends in between then counts twice, never not at all.
    if key:
        bulk.lock_names(connection, in_dollars)
    holds = budgets.holds(connection, in_dollars if request.HasField("call") else (), now)
    held = dict.fromkeys(in_dollars, 0)
    for (scope, holder), amount in holds.items():
        if holder != key:
            held[scope] += amount or 0
    standings = list(_of_runs(connection, run_id, of_runs, held))
    standings += [_of_label(connection, run_id, budget, held, now) for budget in of_labels]

    # An attempt that asks again was let in before. Others have counted on its reservation since.
    own = [
        scope for (scope, holder), amount in holds.items() if holder == key and amount is not None
    ]
    repeats = bool(own) and len(own) == len(in_dollars)
    needs_price = (key or in_dollars) and rules.can_be_priced_in_advance(call)
    model = tidy_name(call.model)
    unpriced_model = model if needs_price and not prices.has_price(model, now) else ""
    to_reserve = 0 if repeats else reserve
    response = _judge(standings, call, to_reserve, unpriced_model, may_wait=not repeats)
    if not request.HasField("call") and response.verdict != pb.BUDGET_VERDICT_REFUSED:
        response = _refuse_unpriced_calls(connection, run_id, standings) or response
    if key and unpriced_model and response.verdict != pb.BUDGET_VERDICT_REFUSED:
        response.verdict = pb.BUDGET_VERDICT_REFUSED
        response.reason = rules.refusal_of_cap(unpriced_model)
        response.only_this_call = True

    if key and in_dollars:
        budgets.release(connection, [each for each, amount in holds.items() if amount is None])
        if response.verdict == pb.BUDGET_VERDICT_ALLOWED and not repeats:
            budgets.reserve(connection, in_dollars, key, reserve, now)
            budgets.forget_expired(connection, now)
    response.limited = bool(standings)
    response.over_cap.extend(_over_cap(connection, run_id, request.running))
    return response


def check_all(
    connection: Connection, requests: Sequence[pb.CheckBudgetRequest], prices: PriceBook, now: int
) -> pb.BatchCheckBudgetResponse:
    if len(requests) > MAX_BATCH:
        raise InvalidArgument(f"a batch may have {MAX_BATCH} checks, not {len(requests)}")
    if any(map(reserves, requests)):
        raise InvalidArgument("a batch cannot reserve money; use CheckBudget for such a call")
    responses = [check(connection, request, prices, now) for request in requests]
    return pb.BatchCheckBudgetResponse(responses=responses)


def _judge(
    standings: Sequence[Standing],
    call: pb.PlannedCall,
    reserve: int,
    unpriced_model: str,
    may_wait: bool,
) -> pb.CheckBudgetResponse:
    for standing in standings:
        if reason := rules.refusal(standing):
            return _refused(standing, reason, only_this_call=False)
    for standing in standings:
        if reason := rules.refusal_of_call(standing, call, reserve, unpriced_model):
            return _refused(standing, reason, only_this_call=True)
    for standing in standings:
        if may_wait and (reason := rules.reason_to_wait(standing, reserve)):
            return pb.CheckBudgetResponse(verdict=pb.BUDGET_VERDICT_WAIT, reason=reason)
    return pb.CheckBudgetResponse(verdict=pb.BUDGET_VERDICT_ALLOWED)


def _refuse_unpriced_calls(
    connection: Connection, run_id: str, standings: Sequence[Standing]
) -> pb.CheckBudgetResponse | None:
    """Names the run's calls in flight that a budget in dollars cannot measure, if it has any."""
    standing = next((s for s in standings if s.limit.max_cost is not None and s.own.unpriced), None)
    run = runs.load(connection, [run_id]).get(run_id) if standing else None
    if not standing or not run or not run.sums.get(Fate.OPEN, NOTHING).unpriced:
        return None
    last_closed = last_closed_invocation(run)
    calls, names = [], set()
    for (_, node_id, iteration), _, node in nodes.pages_of_runs(connection, [run_id]):
        for attempt in node.attempts:
            in_flight = not attempt.end.outcome and attempt.invocation > last_closed
            if in_flight and (unpriced := rules.unpriced_in(attempt)):
                names |= unpriced
                calls.append(
                    pb.PlannedCall(
                        invocation=attempt.invocation,
                        node_id=node_id,
                        iteration=iteration,
                        attempt=attempt.number,
                    )
                )
    if not calls:
        return None
    response = _refused(standing, rules.refusal_of_unpriced(standing, names), only_this_call=True)
    response.unpriced_calls.extend(calls[:MAX_UNPRICED_CALLS])
    return response


def _refused(standing: Standing, reason: str, *, only_this_call: bool) -> pb.CheckBudgetResponse:
    return pb.CheckBudgetResponse(
        verdict=pb.BUDGET_VERDICT_REFUSED,
        reason=reason,
        budget_run_id=standing.run_id,
        only_this_call=only_this_call,
    )


def _of_runs(
    connection: Connection, asking: str, limits: Sequence[tuple[str, Limit]], held: dict[int, int]
) -> Iterator[Standing]:
    if not limits:
        return
    owners = {owner for owner, _ in limits}
    known = runs.load_with_ancestors(connection, {asking, *owners})
    below = trees.below(connection, owners)
    lineage = set(trees.ancestors("", asking, known))
    for owner, limit in limits:
        if owner in lineage:
            spent = spent_by(known.get(owner) or Run()) + below.get(owner, Spent())
        else:
            # The event that links it to its parent has not arrived, or is arriving just now.
            both = runs.load_tree(connection, owner) | runs.load_tree(connection, asking)
            spent = spent_by_all(both.values())
        is_sub_run = owner in known and known[owner].origin.parent_run_id
        yield Standing(
            f"the budget of run {owner}",
            _RAISE_FOR_SUB_RUN if is_sub_run else _RAISE_FOR_RUN,
            limit,
            spent.amount,
            held.get(budgets.scope_of_run(owner), 0),
            owner,
            spent,
        )


def _of_label(
    connection: Connection, asking: str, budget: LabelBudget, held: dict[int, int], now: int
) -> Standing:
    every = "daily" if budget.period == "day" else "monthly"
    spent = budgets.spent_under(connection, budget, now)
    own_runs = runs.load(connection, [asking]).values() if spent.unpriced else ()
    name = f"the {every} budget of label {budget.label_key}={budget.label_value}"
    return Standing(
        f"{name} (from {budget.label_key}={EACH})" if budget.for_each else name,
        f"raise it, or wait for the next {budget.period} in {budget.time_zone}",
        budget.limit,
        spent,
        held.get(budget.scope, 0),
        own=spent_by_all(own_runs),
    )


def _over_cap(connection: Connection, run_id: str, running: Sequence[pb.PlannedCall]) -> list[int]:
    keys = [_key_of(run_id, call) for call in running]
    caps = [read_usd("reserve_usd", call.reserve_usd) for call in running]
    attempts = budgets.find_attempts(connection, keys)
    return [
        index
        for index, (key, cap) in enumerate(zip(keys, caps, strict=True))
        if key in attempts and rules.is_over_cap(attempts[key], cap)
    ]


def _key_of(run_id: str, call: pb.PlannedCall) -> AttemptKey:
    check_node(call.node_id, call.iteration)
    if not call.invocation or not call.attempt:
        raise InvalidArgument("a call with reserve_usd needs its invocation and attempt")
    return AttemptKey(run_id, call.node_id, call.iteration, call.invocation, call.attempt)


def set_budget(connection: Connection, budget: pb.StandingBudget, caller: Caller, now: int) -> None:
    if not budget.label_value:
        raise InvalidArgument(f"label_value is required; give {EACH} for a limit on each value")
    limit = read_limit(budget.limit)
    if limit == _NO_LIMIT:
        raise InvalidArgument("a budget needs max_cost_usd, max_tokens or both")
    zone_named(budget.time_zone)
    saved = LabelBudget(*_identity(budget), budget.time_zone or "UTC", limit)
    budgets.save(connection, saved)
    parts = ", ".join(f"{field.name}={value}" for field, value in budget.limit.ListFields())
    detail = f"{saved.label_key}={saved.label_value} per {saved.period}: {parts}"
    actions.record(connection, caller, now, "set_budget", detail)


def delete_budget(
    connection: Connection, request: pb.DeleteBudgetRequest, caller: Caller, now: int
) -> None:
    label_key, label_value, period = identity = _identity(request)
    if not budgets.remove(connection, identity):
        raise NotFound(f"label {label_key}={label_value} has no budget for each {period}")
    detail = f"{label_key}={label_value} per {period}"
    actions.record(connection, caller, now, "delete_budget", detail)


def _identity(budget: pb.StandingBudget | pb.DeleteBudgetRequest) -> tuple[str, str, str]:
    if not budget.label_key:
        raise InvalidArgument("label_key is required")
    if budget.period not in ("day", "month"):
        raise InvalidArgument(f"period is {budget.period[:40]!r}; use day or month")
    return tidy_name(budget.label_key), tidy_name(budget.label_value), budget.period


def list_budgets(
    connection: Connection, request: pb.ListBudgetsRequest, caller: Caller, now: int
) -> pb.ListBudgetsResponse:
    response = pb.ListBudgetsResponse()
    if caller.only_team:
        for budget in budgets.of_labels(connection, caller.labels):
            spent = budgets.spent_under(connection, budget, now)
            response.budgets.append(_status(connection, budget, spent, now))
        return response
    size = page_size(request.page_size, default=100, maximum=1000)
    after = decode_page_token(request.page_token, str, str, str, str)

    def listed() -> Iterator[tuple[tuple[str, ...], pb.BudgetStatus]]:
        # The first may have been listed whole, and the last shows that there is another page.
        for stored in budgets.starting_at(connection, after and after[:3], size + 2):
            parts: dict[str, Sum | None]
            if stored.label_value == EACH:
                parts = {"": None, **budgets.spent_by_value(connection, stored, now)}
            else:
                parts = {"": budgets.spent_under(connection, stored, now)}
            for value, spent in parts.items():
                if not (after and after[:3] == stored[:3] and value <= after[3]):
                    budget = stored.for_value(value) if value else stored
                    yield (*stored[:3], value), _status(connection, budget, spent, now)

    response.next_page_token = fill_page(response.budgets, listed(), size)
    return response


def _status(
    connection: Connection, budget: LabelBudget, spent: Sum | None, now: int
) -> pb.BudgetStatus:
    max_cost, max_tokens = budget.limit
    held = sum(amount or 0 for amount in budgets.holds(connection, [budget.scope], now).values())
    return pb.BudgetStatus(
        budget=pb.StandingBudget(
            label_key=budget.label_key,
            label_value=budget.label_value,
            period=budget.period,
            time_zone=budget.time_zone,
            limit=pb.Limit(
                max_cost_usd=None if max_cost is None else format_usd(max_cost),
                max_tokens=max_tokens,
            ),
        ),
        spent=None if spent is None else to_totals(spent),
        reserved_usd=format_usd(held),
        for_each=budget.for_each,
    )
