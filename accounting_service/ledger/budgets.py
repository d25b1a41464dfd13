"""Whether a budget lets a call go on."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from accounting_service.ledger.counting import amount_of, count
from accounting_service.ledger.money import MAX_USD, format_usd, parse_usd
from accounting_service.ledger.names import tidy_name
from accounting_service.ledger.nodes import Attempt
from accounting_service.ledger.runs import Run, Spent, call_signature, last_closed_invocation
from accounting_service.ledger.sums import Sum
from runtally_api.accounting.v1 import budgets_pb2 as pb
from service_kit.errors import InvalidArgument

# Such as "sonnet" or "opus[1m]". Only the agent program knows which model it stands for.
_ALIAS = re.compile(r"[a-z]*(\[1m\])?")
_PLAIN_APIS = ("anthropic", "openai")

_ADD_A_PRICE = "add it to the price file"


class Limit(NamedTuple):
    max_cost: int | None
    max_tokens: int | None


NO_LIMIT = Limit(None, None)


class Balance(NamedTuple):
    """One budget, with what is spent and held under it."""

    # Such as "the budget of run r1".
    name: str
    way_out: str
    limit: Limit
    spent: Sum
    # Reserved by other calls and not yet spent.
    held: int = 0
    run_id: str = ""
    # The part of it that the asking run answers for: all of a run's budget, and its own share of a
    # standing one. Left empty if everything has a price.
    own: Spent = Spent()


def read_usd(field: str, text: str) -> int:
    amount = parse_usd(text)
    if amount is None:
        raise InvalidArgument(
            f"{field} is {text[:40]!r}; give dollars from 0 to {MAX_USD}, as 0.50"
        )
    return amount


def read_limit(limit: pb.Limit) -> Limit:
    if limit.max_tokens < 0:
        raise InvalidArgument(f"max_tokens is {limit.max_tokens}; it cannot be negative")
    return Limit(
        read_usd("max_cost_usd", limit.max_cost_usd) if limit.HasField("max_cost_usd") else None,
        limit.max_tokens if limit.HasField("max_tokens") else None,
    )


def can_be_priced_in_advance(call: pb.PlannedCall) -> bool:
    return bool(call.model) and (call.provider in _PLAIN_APIS or not _ALIAS.fullmatch(call.model))


def refusal(balance: Balance) -> str:
    """Why nothing under the budget may go on, or ""."""
    name, way_out, (max_cost, max_tokens), spent, *_ = balance
    tokens = spent.input + spent.output
    if max_tokens is not None and tokens >= max_tokens:
        return f"{name} is used up: {tokens:,} of {max_tokens:,} tokens; {way_out}"
    if max_cost is not None and spent.cost >= max_cost:
        return f"{name} is used up: {_used(spent, max_cost)}; {way_out}"
    return ""


def refusal_of_unpriced(balance: Balance, names: Iterable[str]) -> str:
    return (
        f"{balance.name} is in dollars, and the usage of such a call has no price "
        f"({', '.join(sorted(names)[:5])}); {_ADD_A_PRICE} and run `runtally reprice`"
    )


def unpriced_in(attempt: Attempt) -> set[str]:
    return {line.unpriced for line in count(attempt, 0).lines if line.unpriced}


def refusal_of_call(
    balance: Balance, call: pb.PlannedCall, reserve: int, unpriced_model: str
) -> str:
    """Why one planned call may not start, or "". `unpriced_model` is its model, if unpriced."""
    name, way_out, (max_cost, _), spent, *_ = balance
    if max_cost is None:
        return ""
    if unpriced_model:
        return f"{name} is in dollars, and {unpriced_model} has no price; {_ADD_A_PRICE}"
    signature = call_signature(call.node_id, tidy_name(call.provider), tidy_name(call.model))
    if balance.own.unpriced_by_signature.get(signature, 0) > 0:
        return refusal_of_unpriced(balance, balance.own.unpriced)
    if spent.cost + reserve > max_cost:
        used = _used(spent, max_cost)
        return f"{name} has {used} spent, too much to reserve ${format_usd(reserve)}; {way_out}"
    return ""


def reason_to_wait(balance: Balance, reserve: int) -> str:
    max_cost, taken = balance.limit.max_cost, balance.spent.cost + balance.held
    if max_cost is None or (taken < max_cost and taken + reserve <= max_cost):
        return ""
    return (
        f"{balance.name} has {_used(balance.spent, max_cost)} spent, "
        f"and calls in flight hold ${format_usd(balance.held)}; waiting for them to end"
    )


def _used(spent: Sum, max_cost: int) -> str:
    return f"${format_usd(spent.cost)} of ${format_usd(max_cost)}"


def refusal_of_cap(unpriced_model: str) -> str:
    return f"the call has a cap in dollars, and {unpriced_model} has no price; {_ADD_A_PRICE}"


def still_held(
    amount: int, invocation: int, run: Run | None, attempt: Attempt | None
) -> int | None:
    """What is left of a reservation, or None once it is over. Its events may not be here yet."""
    if run is not None and invocation <= last_closed_invocation(run):
        return None
    if attempt is None:
        return amount
    if attempt.end.outcome:
        return None
    return max(0, amount - amount_of(count(attempt, 0)).cost)


def is_over_cap(attempt: Attempt, cap: int) -> bool:
    spent = amount_of(count(attempt, 0))
    return spent.cost > cap or spent.unpriced > 0


def share_used(status: pb.BudgetStatus) -> Decimal:
    """Of its dollars or its tokens, whichever is nearer to the limit. A limit of 0 is used up."""
    limit, spent, pairs = status.budget.limit, status.spent, []
    if limit.max_cost_usd:
        pairs.append((Decimal(spent.cost_usd or 0), Decimal(limit.max_cost_usd)))
    if limit.HasField("max_tokens"):
        pairs.append((Decimal(spent.input_tokens + spent.output_tokens), Decimal(limit.max_tokens)))
    return max((used / most if most else Decimal(1) for used, most in pairs), default=Decimal())
