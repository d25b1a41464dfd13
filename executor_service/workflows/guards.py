"""Tells whether a key is meant to limit or guard something, so that ignoring it would be unsafe."""

import re

# The sections in which every key does.
_SECTIONS = frozenset(
    {
        *("budget", "retry", "evidence_policy", "container", "fan_out", "on_reject"),
        *("superseded_by", "hooks", "agents", "thinking", "worktree"),
    }
)
_SHORT_WORDS = frozenset({"max", "cap", "deny", "if", "needs", "ttl", "allow", "tries"})
# These count also with one letter wrong, as a word of the key or as all of it.
_WORDS = (
    *("maximum", "limit", "timeout", "deadline", "expires", "budget", "retry", "retries"),
    *("attempts", "parallel", "concurrency", "allowed", "denied", "disallowed", "tools", "hooks"),
    *("permission", "sandbox", "readonly", "worktree", "isolation", "container", "mutates"),
    *("evidence", "required", "depends", "when", "unless", "condition", "trigger", "superseded"),
    *("until", "interactive", "approval", "uncertain", "dependson", "onreject", "fanout"),
    *("allowedtools", "deniedtools", "enabled", "outcomefield", "settingsources", "websearchmode"),
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# By custom, such a key only holds a YAML anchor or a note.
_PRIVATE_PREFIXES = ("x-", "_", ".")
_LONGEST_KEY = 60


def _spellings(word: str) -> set[str]:
    """Two words share one of these if they differ by one letter, or by two that are swapped."""
    return {word[:index] + word[index + 1 :] for index in range(len(word) + 1)}


_SPELLINGS = frozenset(spelling for word in _WORDS for spelling in _spellings(word))


def is_guard(key: str, path: tuple[str | int, ...] = ()) -> bool:
    """`path` leads to the mapping that holds the key."""
    if key.startswith(_PRIVATE_PREFIXES) or len(key) > _LONGEST_KEY:
        return False
    if not _SECTIONS.isdisjoint(path):
        return True
    words = [word.lower() for word in _WORD.findall(key)]
    return key.lower().startswith("max") or any(
        word in _SHORT_WORDS or not _SPELLINGS.isdisjoint(_spellings(word))
        for word in {*words, "".join(words)}
    )
