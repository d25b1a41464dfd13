"""What only the files of a Claude Code session together can show.

The totals written at each exit hold requests that have no line, such as a response that was cut
off. That remainder is the totals less the responses that have lines. Where there is doubt about
what the totals cover, the smaller remainder is taken, so that nothing counts twice.
"""

from collections.abc import Iterator, Sequence
from math import inf

from executor_service.providers.counts import LEGS
from runtally.importers.sessions.claude_log import (
    UNANSWERED,
    ClaudeLog,
    Exit,
    Itemised,
    ModelTotals,
    family_of,
)
from runtally.importers.sessions.logs import set_time
from runtally_api.accounting.v1.events_pb2 import Usage

_COMPACTION = "compaction:"
_SUBAGENT = "subagent:"
_FORK = "fork"
_INPUT, _OUTPUT, _REASONING = map(LEGS.index, ("input_tokens", "output_tokens", "reasoning_tokens"))
_NOTHING = [0.0] * (len(LEGS) + 1)


def note_missing_files(main: ClaudeLog, logs: Sequence[ClaudeLog]) -> bool:
    """Opens a gap for each compaction and subagent that `main` mentions and no file has."""
    main.gaps = {
        name: gap
        for name, gap in main.gaps.items()
        if not name.startswith((_COMPACTION, _SUBAGENT))
    }
    before = len(main.gaps)
    calls = [time for log in logs for time in log.compaction_calls]
    previous = 0
    for time in sorted(main.compactions):
        if not any(previous < call <= time for call in calls):
            main.gaps[f"{_COMPACTION}{time}"] = (time, "a compaction's usage is not in the log")
        previous = time
    # Older versions write no totals, and keep their subagents' files apart from the session's.
    for agent in main.subagents - {log.node_id for log in logs} if main.logs_requests else ():
        main.gaps[f"{_SUBAGENT}{agent}"] = (main.time, "a subagent's log is missing")
    return len(main.gaps) > before


def inheritance(fork: ClaudeLog, original: ClaudeLog) -> Exit | None:
    """The original's totals when it was forked, unless it had gone on since it wrote them."""
    forked_at = fork.began or fork.exits[0].time
    for each in reversed(original.exits):
        if each.start == fork.exits[0].start and each.time <= forked_at:
            return each if (each.next_request or inf) > forked_at else None
    return None


def inherits_totals(log: ClaudeLog) -> bool:
    return bool(log.exits) and log.copied_until >= log.exits[0].start


def note_unknown_inheritance(main: ClaudeLog, logs: Sequence[ClaudeLog]) -> None:
    """Opens a gap if a fork's first totals hold input that may be its own or its original's."""
    main.gaps.pop(_FORK, None)
    if inherits_totals(main) and not main.inherited:
        first = main.exits[0]
        rests = _first_rests(first, logs).values()
        copied = sum(tokens for time, tokens in main.copies.values() if time >= first.start)
        # With less, it copied responses that the totals lack, and those may hide its own.
        if sum(rest[_INPUT] for rest in rests) != copied:
            main.gaps[_FORK] = (first.time, "a fork's totals cannot be told from its original's")


def _first_rests(first: Exit, logs: Sequence[ClaudeLog]) -> dict[str, list[float]]:
    """The most that a fork can have begun with. Later lines may belong to a later compaction."""
    rests = _unitemised(first, None, _between(first.start, first.time + 1, logs))
    return {model: [max(0.0, leg) for leg in rest] for model, rest in rests.items()}


def _between(start: int, end: float, logs: Sequence[ClaudeLog]) -> list[Itemised]:
    responses = {name: each for log in logs for name, each in log.responses.items()}.values()
    return [each for each in responses if start <= each.time < end]


def remainders(main: ClaudeLog, logs: Sequence[ClaudeLog]) -> Iterator[Usage]:
    """For each exit and model, what the remainder has grown by since the exit before."""
    cuts = [time for log in logs for time, reason in log.gaps.values() if reason == UNANSWERED]
    counted: dict[tuple[int, str], list[float]] = {}
    for number, this in enumerate(main.exits):
        end = this.next_request or inf
        covered = _between(this.start, end, logs)
        is_forked = main.copied_until >= this.start
        base = main.inherited if is_forked else None
        if is_forked and not base and number == 0:
            # What the fork began with is unknown, so only later growth can count.
            for model, rest in _first_rests(this, logs).items():
                counted[this.start, model] = rest
            continue
        for model, rest in _unitemised(this, base, covered).items():
            own = [each for each in covered if each.family == family_of(model)]
            if any(each.aborted for each in own):
                # The totals hold an estimate of a stopped response's output. A cut one has 1.
                cut_off = sum(this.start <= cut < end for cut in cuts)
                rest[_OUTPUT], rest[_REASONING] = min(rest[_OUTPUT], cut_off), 0
            before = counted.get((this.start, model), _NOTHING)
            growth = [max(0.0, now - then) for now, then in zip(rest, before, strict=True)]
            has_grown = growth[_INPUT] or (growth[_OUTPUT] and _lacks_output(own))
            if has_grown and rest[_INPUT] >= before[_INPUT]:
                counted[this.start, model] = [a + b for a, b in zip(before, growth, strict=True)]
                yield _remainder(model, growth, this.time, main.seller)


def _lacks_output(responses: Sequence[Itemised]) -> bool:
    return any(each.partial and not each.aborted for each in responses)


def _unitemised(
    this: Exit, base: Exit | None, covered: Sequence[Itemised]
) -> dict[str, list[float]]:
    """By model, the legs and then the number of web searches."""
    parts: dict[str, list[Sequence[float]]] = {}
    names: dict[str, str] = {}
    for sign, totals in ((1, this.totals), (-1, base.totals if base else {})):
        for model, each in totals.items():
            names.setdefault(family_of(model), model.partition("[")[0])
            parts.setdefault(family_of(model), []).append([sign * n for n in _figures(each)])
    for family in {each.family for each in covered}:
        legs = zip(*(each.legs for each in covered if each.family == family), strict=True)
        taken = [*(-sum(leg) for leg in legs), 0.0]
        # A gateway may answer under a name that the totals lack. Then it could be in any of them.
        for account in [parts[family]] if family in parts else parts.values():
            account.append(taken)
    return {names[name]: list(map(sum, zip(*rows, strict=True))) for name, rows in parts.items()}


def _figures(totals: ModelTotals) -> list[float]:
    read, written = totals.cache_read_input_tokens, totals.cache_creation_input_tokens
    return [
        totals.input_tokens + read + written,
        totals.output_tokens,
        read,
        written,
        totals.one_hour_writes,
        totals.thinking_tokens,
        totals.web_search_requests,
    ]


def _remainder(model: str, figures: list[float], time: int, seller: str) -> Usage:
    usage = Usage(response_id=f"remainder:{model}:{time}", model=model, remainder=True)
    *legs, searches = figures
    for leg, figure in zip(LEGS, legs, strict=True):
        setattr(usage, leg, figure)
    usage.seller, usage.other_fees = seller, searches > 0
    set_time(usage.time, time)
    return usage
