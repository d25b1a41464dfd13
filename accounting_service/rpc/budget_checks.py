"""CheckBudget and BatchCheckBudget."""

from collections.abc import Iterator, Sequence

from sqlalchemy import Connection

from accounting_service.ledger import budgets as rules
from accounting_service.ledger.budgets import NO_LIMIT, Balance, Limit, read_limit, read_usd
from accounting_service.ledger.names import check_node, check_run_id, tidy_name
from accounting_service.ledger.runs import (
    Run,
    Spent,
    last_closed_invocation,
    spent_by,
    spent_by_all,
    tidy_labels,
)
from accounting_service.ledger.sums import NOTHING, Fate
from accounting_service.prices.book import PriceBook
from accounting_service.store import budgets, nodes, runs, trees
from accounting_service.store.budgets import EACH, AttemptKey, LabelBudget
from runtally_api.accounting.v1 import budgets_pb2 as pb
from service_kit import bulk
from service_kit.errors import InvalidArgument

MAX_UNPRICED_CALLS = 100
MAX_BATCH = 100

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
    of_runs = [(owner, limit) for owner, limit in of_runs if limit != NO_LIMIT]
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
    balances = list(_of_runs(connection, run_id, of_runs, held))
    balances += [_of_label(connection, run_id, budget, held, now) for budget in of_labels]

    # An attempt that asks again was let in before. Others have counted on its reservation since.
    own = [
        scope for (scope, holder), amount in holds.items() if holder == key and amount is not None
    ]
    repeats = bool(own) and len(own) == len(in_dollars)
    needs_price = (key or in_dollars) and rules.can_be_priced_in_advance(call)
    model = tidy_name(call.model)
    unpriced_model = model if needs_price and not prices.has_price(model, now) else ""
    to_reserve = 0 if repeats else reserve
    response = _judge(balances, call, to_reserve, unpriced_model, may_wait=not repeats)
    if not request.HasField("call") and response.verdict != pb.BUDGET_VERDICT_REFUSED:
        response = _refuse_unpriced_calls(connection, run_id, balances) or response
    if key and unpriced_model and response.verdict != pb.BUDGET_VERDICT_REFUSED:
        response.verdict = pb.BUDGET_VERDICT_REFUSED
        response.reason = rules.refusal_of_cap(unpriced_model)
        response.only_this_call = True

    if key and in_dollars:
        budgets.release(connection, [each for each, amount in holds.items() if amount is None])
        if response.verdict == pb.BUDGET_VERDICT_ALLOWED and not repeats:
            budgets.reserve(connection, in_dollars, key, reserve, now)
            budgets.forget_expired(connection, now)
    response.limited = bool(balances)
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
    balances: Sequence[Balance],
    call: pb.PlannedCall,
    reserve: int,
    unpriced_model: str,
    may_wait: bool,
) -> pb.CheckBudgetResponse:
    for balance in balances:
        if reason := rules.refusal(balance):
            return _refused(balance, reason, only_this_call=False)
    for balance in balances:
        if reason := rules.refusal_of_call(balance, call, reserve, unpriced_model):
            return _refused(balance, reason, only_this_call=True)
    for balance in balances:
        if may_wait and (reason := rules.reason_to_wait(balance, reserve)):
            return pb.CheckBudgetResponse(verdict=pb.BUDGET_VERDICT_WAIT, reason=reason)
    return pb.CheckBudgetResponse(verdict=pb.BUDGET_VERDICT_ALLOWED)


def _refuse_unpriced_calls(
    connection: Connection, run_id: str, balances: Sequence[Balance]
) -> pb.CheckBudgetResponse | None:
    """Names the run's calls in flight that a budget in dollars cannot measure, if it has any."""
    balance = next((s for s in balances if s.limit.max_cost is not None and s.own.unpriced), None)
    run = runs.load(connection, [run_id]).get(run_id) if balance else None
    if not balance or not run or not run.sums.get(Fate.OPEN, NOTHING).unpriced:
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
    response = _refused(balance, rules.refusal_of_unpriced(balance, names), only_this_call=True)
    response.unpriced_calls.extend(calls[:MAX_UNPRICED_CALLS])
    return response


def _refused(balance: Balance, reason: str, *, only_this_call: bool) -> pb.CheckBudgetResponse:
    return pb.CheckBudgetResponse(
        verdict=pb.BUDGET_VERDICT_REFUSED,
        reason=reason,
        budget_run_id=balance.run_id,
        only_this_call=only_this_call,
    )


def _of_runs(
    connection: Connection, asking: str, limits: Sequence[tuple[str, Limit]], held: dict[int, int]
) -> Iterator[Balance]:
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
            both = runs.load_with_descendants(connection, {owner, asking})
            spent = spent_by_all(both.values())
        is_sub_run = owner in known and known[owner].origin.parent_run_id
        yield Balance(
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
) -> Balance:
    every = "daily" if budget.period == "day" else "monthly"
    spent = budgets.spent_under(connection, budget, now)
    own_runs = runs.load(connection, [asking]).values() if spent.unpriced else ()
    name = f"the {every} budget of label {budget.label_key}={budget.label_value}"
    return Balance(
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
