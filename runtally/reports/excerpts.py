"""Shortens text for a report. The end is kept: it tells names apart, and holds an error's cause."""

import re
from collections import defaultdict
from collections.abc import Iterable
from os.path import commonprefix

from runtally.reports.plain_text import one_line

# A terminal's commands for colours and the cursor, for links and titles, and for character sets.
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|\([0-B])")


def no_colours(text: str) -> str:
    return _TERMINAL_CODES.sub("", text)


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters, cut in the middle."""
    line = one_line(no_colours(text))
    if len(line) <= limit:
        return line
    start = (limit - 1) // 2
    return f"{line[:start]}…{line[len(line) - (limit - 1 - start) :]}"


def short_names(names: Iterable[str], limit: int) -> dict[str, str]:
    """Names that would look the same once shortened show the part in which they differ."""
    short = {name: shorten(name, limit) for name in names}
    alike = defaultdict(list)
    for name, text in short.items():
        alike[text].append(name)
    for group in alike.values():
        if len(group) > 1:
            start = max(0, len(commonprefix(group)) - 3)  # noqa: RUF071
            short.update((name, f"…{one_line(name[start:], limit - 1)}") for name in group)
    return short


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
