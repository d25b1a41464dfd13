"""The text by which an iteration says that its loop is finished."""

import re

# Bounded, so that an output full of `<` takes time in proportion to its length.
_TAGGED = r"<([a-z][\w-]{{0,99}}+)[^<>]*+>\s*+{signal}\s*+</\1>"
_PROMISE_START = re.compile("<promise>", re.IGNORECASE)
_PROMISE_END = re.compile("</promise>", re.IGNORECASE)


def _tagged(signal: str) -> re.Pattern[str]:
    return re.compile(_TAGGED.format(signal=re.escape(signal)), re.IGNORECASE)


def gives_signal(output: str, signal: str) -> bool:
    """In tags, alone on a line, or at the very end. "Not DONE yet" does not count."""
    return bool(
        _tagged(signal).search(output)
        or re.search(rf"{re.escape(signal)}[\s.,;:!?]*+\Z", output)
        or signal in map(str.strip, output.splitlines())
    )


def without_signals(output: str, signal: str | None) -> str:
    kept, position = [], 0
    while (start := _PROMISE_START.search(output, position)) and (
        end := _PROMISE_END.search(output, start.end())
    ):
        kept.append(output[position : start.start()])
        position = end.end()
    text = "".join([*kept, output[position:]])
    return (_tagged(signal).sub("", text) if signal else text).strip()
