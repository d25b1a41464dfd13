"""Between Python's values and the contract's."""

from decimal import Decimal, InvalidOperation
from numbers import Integral
from typing import Any, TypeVar

from google.protobuf.message import Message

from runtally.reports.run_view import RUN_STATUSES
from runtally_api.accounting.v1.budgets_pb2 import Limit
from runtally_api.executor.v1 import executor_pb2 as pb
from service_kit.errors import InvalidArgument

Dollars = Decimal | str | float
MessageT = TypeVar("MessageT", bound=Message)

_MOST_DOLLARS = 10**9


def message_of(kind: type[MessageT], **fields: Any) -> MessageT:
    """A message of a caller's values. Protobuf's own errors do not say which one it refused."""
    try:
        return kind(**fields)
    except (TypeError, ValueError):
        name, value = fields.popitem()
    # This raises if an earlier field is wrong. If none is, the last one was.
    message_of(kind, **fields)
    raise InvalidArgument(f"{name} cannot be {value!a:.80}: its type or range is wrong")


def status_name(run: pb.Run) -> str:
    """Such as "completed"."""
    return RUN_STATUSES.get(run.status, "unknown")


def status_number(name: str) -> pb.RunStatus.ValueType:
    try:
        return pb.RunStatus.Value(f"RUN_STATUS_{name.upper()}")
    except ValueError:
        raise InvalidArgument(f"{name!r} is not a status of a run") from None


def is_active(run: pb.Run) -> bool:
    """It has neither ended nor paused."""
    return run.status in (pb.RUN_STATUS_PENDING, pb.RUN_STATUS_RUNNING)


def budget_limit(max_cost_usd: Dollars | None, max_tokens: int | None) -> Limit | None:
    if max_cost_usd is None and max_tokens is None:
        return None
    if max_tokens is not None and not (
        isinstance(max_tokens, Integral) and 0 <= max_tokens <= 2**53
    ):
        raise InvalidArgument(f"a token limit is an integer from 0 to 2^53, not {max_tokens!r}")
    cost = None if max_cost_usd is None else _dollars(max_cost_usd)
    return Limit(max_cost_usd=cost, max_tokens=max_tokens)


def _dollars(amount: Dollars) -> str:
    try:
        exact = Decimal(str(amount).strip().removeprefix("$"))
        if exact.is_finite() and 0 <= exact <= _MOST_DOLLARS and exact.adjusted() > -20:
            return f"{exact:f}"
    except InvalidOperation:
        pass
    raise InvalidArgument(f"a cost limit is an amount of dollars such as 2.50, not {amount!r}")
