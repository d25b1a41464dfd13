"""Keeps the values of secret variables out of what nodes print, say and return."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

from service_kit.environment import HIDDEN, hidden_texts, hide

_SECRET_NAME = re.compile(
    r"SECRET|PASSW(OR)?D|PASSPHRASE|(API|ACCESS|PRIVATE|MASTER)_?KEY|(^|_)BEARER(_|$)"
    r"|(TOKEN|_PWD|(^|_)(PASS|PAT|AUTH|AUTHORIZATION|CREDENTIALS?|DSN))(_\d+)?$"
)
# With such a name a short value is more likely a setting, as in SORT_KEY=name.
_SECRET_NAME_IF_LONG = re.compile(r"(^|_)(KEY|TOKEN|COOKIE|HEADERS|WEBHOOK)(_|$)")
_LONG_CHARACTERS = 16
# These say where a secret is, or which one is meant.
_HARMLESS_NAME = re.compile(
    r"_(FILE|PATH|DIR|ID|NAME|HELPER|MS|SECONDS)$|^GIT_CONFIG_KEY_|_APPLICATION_CREDENTIALS$"
)
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
# Stock passwords protect nothing, and masking them would garble ordinary text.
_ORDINARY_WORDS = frozenset(
    {"changeme", "default", "disabled", "enabled", "example", "password", "postgres"}
    | {"required", "runtally", "secret", "testing", "unused"}
)
# A shorter piece of a secret, left by a cut, gives too little away to be worth masking.
_SHORTEST_PIECE = 8
_LABEL = re.compile(r"\[hidden:[0-9a-f]{6}\]")
# Text that only looks like a label is stored with one more colon.
_LOOKALIKE = re.compile(r"\[hidden(:+[0-9a-f]{6}\])")
_ESCAPED = re.compile(r"\[hidden:(:+[0-9a-f]{6}\])")


def hide_variables(variables: Mapping[str, str]) -> None:
    """Hide the values of those variables that hold secrets, going by their names."""
    for name, value in variables.items():
        for secret in _secrets_in(name.upper(), value.strip()):
            # Also as JSON and `set -x` quote it.
            for form in (secret, json.dumps(secret)[1:-1], secret.replace("'", r"'\''")):
                hide(form)


def mask(text: str) -> str:
    return _replace(text, lambda _: HIDDEN)


def mask_within(value: Any) -> Any:
    """A JSON value with all its text masked."""
    if isinstance(value, dict):
        return {mask(key): mask_within(each) for key, each in value.items()}
    if isinstance(value, list):
        return [mask_within(each) for each in value]
    return mask(value) if isinstance(value, str) else value


def mask_excerpt(text: str) -> str:
    """For text that was cut from a longer one, perhaps in the middle of a secret."""
    text = mask(text)
    if (size := _begun_at_end(text, _secrets())) >= _SHORTEST_PIECE:
        text = text[:-size] + HIDDEN
    backwards = tuple(secret[::-1] for secret in _secrets())
    if (size := _begun_at_end(text[::-1], backwards)) >= _SHORTEST_PIECE:
        text = HIDDEN + text[size:]
    return text


def conceal(output: str) -> str:
    """An output as it is stored: each secret becomes a label, which `reveal` can turn back."""
    return _replace(_LOOKALIKE.sub(lambda found: f"[hidden:{found[1]}", output), _label)


def reveal(stored: str) -> str | None:
    """The whole output, or None if this process does not have one of its secrets."""
    if labels := set(_LABEL.findall(stored)):
        secrets = {_label(secret): secret for secret in _secrets()}
        if not labels <= secrets.keys():
            return None
        stored = _LABEL.sub(lambda label: secrets[label[0]], stored)
    return _ESCAPED.sub(r"[hidden\1", stored)


class StreamMask:
    """Masks text that arrives in parts, by holding back what may be the start of a secret."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, part: str) -> str:
        text, secrets = self._held + part, _secrets()
        cut = len(text) - _begun_at_end(text, secrets)
        if cut < len(text):
            # A whole secret can end with the start of another.
            whole = _pattern(secrets).finditer(text)
            cut = next((found.start() for found in whole if found.start() < cut < found.end()), cut)
        self._held = text[cut:]
        return mask(text[:cut])

    def rest(self) -> str:
        held, self._held = self._held, ""
        return mask_excerpt(held) if held else ""


def _secrets_in(name: str, value: str) -> Iterator[str]:
    yield from _URL_PASSWORD.findall(value)
    if _HARMLESS_NAME.search(name):
        return
    if _SECRET_NAME.search(name) or (
        len(value) >= _LONG_CHARACTERS and _SECRET_NAME_IF_LONG.search(name)
    ):
        yield value
        # A private key is often shown indented, or a line at a time.
        for line in map(str.strip, value.splitlines()):
            if len(line) >= _LONG_CHARACTERS and not line.startswith("-----"):
                yield line


def _secrets() -> tuple[str, ...]:
    _hide_own_environment()
    return _longest_first(hidden_texts())


@cache
def _hide_own_environment() -> None:
    hide_variables(os.environ)


@lru_cache(maxsize=1)
def _longest_first(secrets: frozenset[str]) -> tuple[str, ...]:
    worth_masking = (secret for secret in secrets if secret.lower() not in _ORDINARY_WORDS)
    return tuple(sorted(worth_masking, key=len, reverse=True))


def _pattern(secrets: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, secrets)))


def _replace(text: str, replacement: Callable[[str], str]) -> str:
    present = tuple(filter(text.__contains__, _secrets()))
    return _pattern(present).sub(lambda found: replacement(found[0]), text) if present else text


def _begun_at_end(text: str, secrets: tuple[str, ...]) -> int:
    """The length of the longest end of the text with which a secret begins, but does not end."""
    longest = 0
    for secret in secrets:
        start = text.find(secret[0], max(0, len(text) - len(secret) + 1))
        while start >= 0 and not secret.startswith(text[start:]):
            start = text.find(secret[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


def _label(secret: str) -> str:
    return f"[hidden:{hashlib.sha256(secret.encode(errors='replace')).hexdigest()[:6]}]"
