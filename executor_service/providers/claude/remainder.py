"""Settling the responses that the stream showed against Claude Code's totals per model.

Only those totals hold compaction and other side requests.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field

from executor_service.providers.claude.responses import family
from executor_service.providers.counts import LEGS, has_tokens, is_count, usage_from_messages
from executor_service.providers.news import News, Short, web_search_fee
from executor_service.providers.request import Json
from runtally_api.accounting.v1.events_pb2 import Usage


@dataclass(slots=True)
class _Account:
    model: str
    growth: list[Usage] = field(default_factory=list)
    main: list[Usage] = field(default_factory=list)
    subagent: list[Usage] = field(default_factory=list)


def settle(
    start: Mapping[str, Json],
    final: Mapping[str, Json],
    main: Sequence[Usage],
    subagent: Sequence[Usage],
    *,
    broken_off: bool,
    subagent_may_have_retried: bool = False,
    asked_for: str = "",
) -> list[News]:
    """`broken_off` says that a response was cut or stopped, so the totals hold an estimate.

    `asked_for` is the main conversation's model.
    """
    growth = [
        _difference([_totals(name, totals)], [_totals(name, start.get(name, {}))])
        for name, totals in final.items()
    ]
    main_model = family(_model_name(asked_for, final.get(asked_for, {})))
    accounts = _accounts(list(filter(has_tokens, growth)), main, subagent, main_model)
    news = [
        item
        for account in accounts
        for item in _settle_account(account, broken_off, subagent_may_have_retried)
    ]
    if main and _searches(final) != _searches(start):
        news.append(web_search_fee(main[0].model))
    return news


def _searches(by_model: Mapping[str, Json]) -> list[object]:
    return [count for totals in by_model.values() if (count := totals.get("webSearchRequests"))]


def _accounts(
    growth: Sequence[Usage], main: Sequence[Usage], subagent: Sequence[Usage], main_model: str
) -> Iterable[_Account]:
    accounts: dict[str, _Account] = {}
    for usage in growth:
        accounts.setdefault(family(usage.model), _Account(usage.model)).growth.append(usage)
    # A gateway may answer under another name than the one that was asked for.
    renamed = {family(seen.model): main_model for seen in main} | {name: name for name in accounts}
    for seen in (*main, *subagent):
        if renamed.get(family(seen.model)) not in accounts:
            # Settled by name, its responses would be counted twice.
            return [_Account(seen.model, list(growth), list(main), list(subagent))]
    for seen in main:
        accounts[renamed[family(seen.model)]].main.append(seen)
    for seen in subagent:
        accounts[renamed[family(seen.model)]].subagent.append(seen)
    return accounts.values()


def _settle_account(account: _Account, broken_off: bool, may_have_retried: bool) -> list[News]:
    seen = [*account.main, *account.subagent]
    remainder = _difference(account.growth, seen)
    news: list[News] = []
    if not all(is_count(u.input_tokens) and is_count(u.output_tokens) for u in (remainder, *seen)):
        # Totals that are at odds with what was seen say nothing about what was not.
        return [Short("Claude Code's totals disagree with its responses")]
    if not broken_off and _shows_a_cut(remainder, account.subagent, may_have_retried):
        news.append(Short("a subagent's response may have been cut off"))
        broken_off = True
    if broken_off:
        remainder.output_tokens = 0
        remainder.ClearField("reasoning_tokens")
        remainder.partial = True
    else:
        news += [_finished(usage) for usage in account.subagent if usage.partial]
    if has_tokens(remainder):
        remainder.model = seen[0].model if seen else account.model
        remainder.model_assumed = not seen
        remainder.response_id = f"remainder:{account.model}"
        remainder.remainder = True
        if seen:
            # A side request is made with the same settings as the conversation.
            remainder.service_tier, remainder.speed = seen[-1].service_tier, seen[-1].speed
            remainder.inference_geo = seen[-1].inference_geo
        news.append(remainder)
    return news


def _shows_a_cut(remainder: Usage, subagent: Sequence[Usage], may_have_retried: bool) -> bool:
    """Claude Code need not announce that a subagent's response was cut off."""
    if remainder.input_tokens:
        return bool(subagent) and may_have_retried
    # Output that belongs to no request can only be an estimate.
    return remainder.output_tokens > 0 and not any(usage.partial for usage in subagent)


def _finished(usage: Usage) -> Usage:
    finished = copy(usage)
    finished.partial = False
    return finished


def _totals(model: str, totals: Json) -> Usage:
    usage = usage_from_messages(
        {
            "input_tokens": totals.get("inputTokens"),
            "output_tokens": totals.get("outputTokens"),
            "cache_read_input_tokens": totals.get("cacheReadInputTokens"),
            "cache_creation_input_tokens": totals.get("cacheCreationInputTokens"),
            "cache_creation": {
                "ephemeral_1h_input_tokens": totals.get("cacheCreationEphemeral1hInputTokens")
            },
            "output_tokens_details": {"thinking_tokens": totals.get("thinkingTokens")},
        }
    )
    usage.model = _model_name(model, totals)
    return usage


def _model_name(asked_for: str, totals: Json) -> str:
    """A cloud's name for a deployment, such as an ARN, may not say which model it is."""
    name = asked_for if "claude" in asked_for else totals.get("canonicalModel") or asked_for
    return name.partition("[")[0]


def _difference(whole: Sequence[Usage], parts: Sequence[Usage]) -> Usage:
    rest = Usage(model=whole[0].model if whole else "")
    for leg in LEGS:
        figure = sum(getattr(u, leg) for u in whole) - sum(getattr(u, leg) for u in parts)
        # The totals have a zero where no response reported the leg.
        if figure or leg in ("input_tokens", "output_tokens"):
            setattr(rest, leg, figure)
    return rest
