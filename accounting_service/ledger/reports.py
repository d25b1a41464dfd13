"""Validation: what is kept of the usage that a sender reported."""

import re
from collections.abc import Iterable
from hashlib import sha256
from typing import Literal

from msgspec.structs import replace

from accounting_service.ledger.money import MAX_USD, parse_usd
from accounting_service.ledger.names import MAX_NAME_LENGTH, tidy_name
from accounting_service.ledger.periods import read_time
from accounting_service.ledger.sums import UNKNOWN, Stored, Sum
from accounting_service.ledger.terms import Terms, terms_of
from runtally_api.accounting.v1.events_pb2 import Usage

MAX_COUNT = 2.0**53
# The id of an attempt's final aggregate. No response has an empty id.
AGGREGATE = ""
LEFT_OUT_WHOLE = "a usage report was left out"
MAX_ALIASES = 4

# Shorter ids come from gateways and local servers, which repeat them. ":N" is a request within one.
is_provider_id = re.compile(
    r"(?:(?:msg|req|resp)_[\w-]{8,}|(?:chatcmpl|gen)-[\w-]{20,})(?::\d+)?", re.ASCII
).fullmatch

_Leg = Literal[
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "reasoning_tokens",
]


class Report(Stored):
    """The validated figure of one response, or an attempt's aggregate, with its price."""

    response_id: str
    model: str
    time: int
    # UNKNOWN if the report was left out.
    amount: Sum
    # The id of the price used; the run keeps its description. 0 if there is none.
    price: int = 0
    # Names the model, or its legs, that had no price.
    unpriced: str = ""
    # What was left out, and why.
    problem: str = ""
    cache_write_1h: int | None = None
    stated_cost: int | None = None
    remainder: bool = False
    model_assumed: bool = False
    # A cache leg was left out, so the rates that applied are not known.
    cache_unknown: bool = False
    # Set where a tier applied: the cost without it.
    base_cost: int | None = None
    other_fees: bool = False
    # None if they are ordinary.
    terms: Terms | None = None
    # Its other ids. An aggregate has its own here, if that is a provider's.
    aliases: tuple[str, ...] = ()
    # Set if it is not that of its attempt.
    session_id: str = ""
    # A correction has taken it out of the sums. Its event still says what it was.
    voided: bool = False


def voided(report: Report) -> Report:
    nothing = Sum(reports=1, priced=1)
    return replace(report, amount=nothing, price=0, unpriced="", base_cost=None, voided=True)


def provider_ids_in(response_ids: Iterable[str]) -> list[str]:
    """The executor puts a prefix before the ids of Claude's subagents."""
    return [name for each in response_ids if is_provider_id(name := each.removeprefix("subagent:"))]


def response_id_of(usage: Usage, position: int) -> str:
    response_id = usage.response_id
    if not response_id:
        return f"\0{position}"
    if len(response_id) > MAX_NAME_LENGTH:
        digest = sha256(response_id.encode()).hexdigest()
        # A provider's id stays one.
        return f"{response_id[:32]}{digest}" if is_provider_id(response_id) else digest
    return response_id


def validate(usage: Usage, response_id: str, time: int) -> Report:
    """The report as it will count, not yet priced. `time` is its event's."""
    problems: list[str] = []
    report = Report(response_id, tidy_name(usage.model), time, UNKNOWN)
    if response_id == AGGREGATE:
        report.aliases = tuple(provider_ids_in([response_id_of(usage, 0)]))
    elif aliases := usage.aliases[:MAX_ALIASES]:
        report.aliases = tuple(sorted({alias[:MAX_NAME_LENGTH] for alias in aliases}))
    if session_id := usage.session_id:
        report.session_id = tidy_name(session_id)
    input_tokens = _count(usage, "input_tokens", usage.input_tokens, problems)
    output_tokens = _count(usage, "output_tokens", usage.output_tokens, problems)
    if input_tokens is None or output_tokens is None:
        report.problem = _why_left_out(usage, problems)
        return report

    amount = Sum(reports=1, input=input_tokens, output=output_tokens, short=int(usage.partial))
    report.amount = amount
    report.remainder = usage.remainder
    report.model_assumed = usage.model_assumed
    report.other_fees = usage.other_fees
    report.terms = terms_of(usage)
    has = usage.HasField
    if has("cache_read_tokens") or has("cache_write_tokens") or has("cache_write_1h_tokens"):
        _keep_cache_legs(usage, report, problems)
    if has("reasoning_tokens"):
        reasoning = _part(usage, "reasoning_tokens", output_tokens, "output_tokens", problems)
        if reasoning is not None:
            amount.reasoning, amount.reasoning_reports = reasoning, 1
    if has("cost_usd"):
        # A double holds 15 digits; the rest is the noise of its sender's arithmetic.
        report.stated_cost = parse_usd(f"{usage.cost_usd:.15g}")
        if report.stated_cost is None:
            problems.append(f"cost_usd is {usage.cost_usd}, not an amount from 0 to {MAX_USD}")
    if has("time"):
        own_time = read_time(usage.time)
        if own_time is None:
            problems.append("time is not in the years 1970 to 9998")
        else:
            report.time = own_time
    if problems:
        report.problem = f"part of a usage report was left out: {'; '.join(problems)}"
    return report


def _why_left_out(usage: Usage, problems: list[str]) -> str:
    """Empty for a report without any figure: absent usage is unknown, but it is not wrong."""
    if not any(field.type == field.TYPE_DOUBLE for field, _ in usage.ListFields()):
        return ""
    required: tuple[_Leg, ...] = ("input_tokens", "output_tokens")
    problems += [f"{leg} is missing" for leg in required if not usage.HasField(leg)]
    return f"{LEFT_OUT_WHOLE}: {'; '.join(problems)}"


def _keep_cache_legs(usage: Usage, report: Report, problems: list[str]) -> None:
    amount = report.amount
    read = _part(usage, "cache_read_tokens", amount.input, "input_tokens", problems)
    if read is not None:
        amount.cache_read, amount.cache_read_reports = read, 1
    unread = amount.input - amount.cache_read
    written = _part(usage, "cache_write_tokens", unread, "the rest of input_tokens", problems)
    if written is not None:
        amount.cache_write, amount.cache_write_reports = written, 1
    report.cache_write_1h = _part(
        usage, "cache_write_1h_tokens", amount.cache_write, "cache_write_tokens", problems
    )
    report.cache_unknown = bool(problems)


def _part(usage: Usage, leg: _Leg, whole: int, whole_name: str, problems: list[str]) -> int | None:
    count = _count(usage, leg, getattr(usage, leg), problems)
    if count is not None and count > whole:
        problems.append(f"{leg} is {count}, more than {whole_name} ({whole}), which includes it")
        return None
    return count


def _count(usage: Usage, leg: _Leg, value: float, problems: list[str]) -> int | None:
    if 0 < value <= MAX_COUNT and value.is_integer():
        return int(value)
    if value == 0:
        return 0 if usage.HasField(leg) else None
    problems.append(f"{leg} is {value}, not a whole number from 0 to 2^53")
    return None
