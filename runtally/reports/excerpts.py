"""Shortens text for a report. The end is kept: it tells names apart, and holds an error's cause."""

import re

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


def excerpt(text: str, limit: int = 2000) -> str:
    """The start and the end of a long text, without colours."""
    text = no_colours(text)
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n… {len(text) - 2 * half:,} characters left out …\n{text[-half:]}"
