"""Shortens text for a report. The end is kept: it tells names apart, and holds an error's cause."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from os.path import commonprefix

from runtally.reports.plain_text import one_line

# A terminal's commands for colours and the cursor, for links and titles, and for character sets.
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|\([0-B])")
_COLOURS_IN_JSON = re.compile(r"(?<!\\)\\u001b\[[\d;]*m")


def no_colours(text: str, is_json: bool = False) -> str:
    return (_COLOURS_IN_JSON if is_json else _TERMINAL_CODES).sub("", text)


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters, cut in the middle."""
    line = one_line(no_colours(text))
    if len(line) <= limit:
        return line
    start = (limit - 1) // 2
    return f"{line[:start]}…{line[len(line) - (limit - 1 - start) :]}"


def short_names(names: Collection[str], limit: int) -> dict[str, str]:
    """Long names that begin alike are shown from the word in which they differ."""
    half = limit // 2
    short = {name: shorten(name, limit) for name in names}
    for shared, group in _alike({name: name[:half] for name in names if len(name) > limit}):
        if word := max(shared.rfind(mark) + 1 for mark in "-_. "):
            short.update((name, f"…{shorten(name[word:], limit - 1)}") for name in group)
    for shared, group in _alike(short):
        for name in group:
            short[name] = f"{short[name][: half - 1]}…{one_line(name[len(shared) :], limit - half)}"
    return short


def _alike(looks: Mapping[str, str]) -> list[tuple[str, list[str]]]:
    """The groups of names that look the same, each with the start that its names share."""
    groups = defaultdict(list)
    for name, look in looks.items():
        groups[look].append(name)
    return [(commonprefix(each), each) for each in groups.values() if len(each) > 1]  # noqa: RUF071


def last_line(text: str) -> str:
    return no_colours(text).strip().rpartition("\n")[2]


def excerpt(text: str, limit: int = 2000) -> str:
    """The start and the end of a long text, without colours. A short line counts as 50."""
    text = no_colours(text)
    lines = max(2, limit // 100)
    if len(text) <= limit and text.count("\n") <= 2 * lines:
        return text
    text = text.rstrip()
    start = "\n".join(text[: limit // 2].split("\n")[:lines])
    end = "\n".join(text[len(start) :][-(limit // 2) :].split("\n")[-lines:])
    left_out = len(text) - len(start) - len(end)
    return f"{start}\n… {left_out:,} characters left out …\n{end}" if left_out > 1 else text
