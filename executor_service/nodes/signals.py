"""The text by which an iteration says that its loop is finished."""

import re

# Bounded, so that an output full of `<` takes time in proportion to its length.
_TAGGED = r"<([a-z][\w-]{{0,99}}+)[^<>]*+>\s*+{signal}\s*+</\1>"
# Markdown that a model may put around a signal.
_EMPHASIS = "*`"
_NO_END = ("..", "e.g.", "i.e.", "vs.")
_PROMISE_START = re.compile("<promise>", re.IGNORECASE)
_PROMISE_END = re.compile("</promise>", re.IGNORECASE)


def _tagged(signal: str) -> re.Pattern[str]:
    return re.compile(_TAGGED.format(signal=re.escape(signal)), re.IGNORECASE)


def gives_signal(output: str, signal: str) -> bool:
    """In tags, alone on a line, or as the last sentence. "It is not DONE" does not count."""
    return bool(
        _tagged(signal).search(output)
        or signal in map(str.strip, output.splitlines())
        or _is_last_sentence(output, signal)
    )


def _is_last_sentence(output: str, signal: str) -> bool:
    before, found, after = output.rpartition(signal)
    if not found or after.strip(_EMPHASIS + ".! \t\r\n"):
        return False
    before = before.rstrip(_EMPHASIS)
    sentence = before.rstrip(" \t")
    if not sentence or sentence.endswith("\n"):
        return True
    # The space tells "Fixed. DONE" from "status.DONE", and "not... DONE" is one sentence.
    ending = sentence.rstrip(_EMPHASIS + "\"')")
    return sentence != before and ending.endswith((".", "!", "?")) and not ending.endswith(_NO_END)


def without_signals(output: str, signal: str | None) -> str:
    kept, position = [], 0
    while (start := _PROMISE_START.search(output, position)) and (
        end := _PROMISE_END.search(output, start.end())
    ):
        kept.append(output[position : start.start()])
        position = end.end()
    text = "".join([*kept, output[position:]])
    return (_tagged(signal).sub("", text) if signal else text).strip()
