"""The text by which an iteration says that its loop is finished."""

import re

# Bounded, so that an output full of `<` takes time in proportion to its length.
_TAGGED = r"<([a-z][\w-]{{0,99}}+)[^<>]*+>\s*+{signal}\s*+</\1>"
# Markdown that a model may put around a signal.
_EMPHASIS = "*`"
_NO_END = ("..", "e.g.", "i.e.", "vs.")
_CLAUSE_END = re.compile(r"[.!?,;:\n\N{EM DASH}]")
_LONGEST_CLAUSE = 120
# With one of these in its clause, a signal is denied or promised rather than given.
_DOUBT = re.compile(
    r"\b(?:not|cannot|never|unable|yet|will|would|if|unless|when|once|until)\b"
    r"|n['\u2019]t\b|['\u2019]ll\b|\bno\W*<>",
    re.IGNORECASE,
)
_PROMISE_START = re.compile("<promise>", re.IGNORECASE)
_PROMISE_END = re.compile("</promise>", re.IGNORECASE)


def _tagged(signal: str) -> re.Pattern[str]:
    return re.compile(_TAGGED.format(signal=re.escape(signal)), re.IGNORECASE)


def gives_signal(output: str, signal: str) -> bool:
    """In tags, alone on a line, or as the last sentence. Talk about it does not count."""
    return bool(
        any(map(_is_meant, _tagged(signal).finditer(output)))
        or signal in map(str.strip, output.splitlines())
        or _is_last_sentence(output, signal)
    )


def _is_meant(tag: re.Match[str]) -> bool:
    before = tag.string[max(tag.start() - _LONGEST_CLAUSE, 0) : tag.start()]
    after = tag.string[tag.end() : tag.end() + _LONGEST_CLAUSE]
    # A capital letter after the tag begins a new sentence.
    after = "" if after.lstrip(_EMPHASIS + " ")[:1].isupper() else after
    return not _DOUBT.search(f"{_CLAUSE_END.split(before)[-1]}<>{_CLAUSE_END.split(after)[0]}")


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
