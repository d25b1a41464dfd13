"""Our environment variables, and keeping the secret ones from nodes, agents and logs."""

import os
import re
import threading
from functools import cache

SECRET_VARIABLES = (
    "RUNTALLY_TOKEN",
    "RUNTALLY_TOKEN_FILE",
    "RUNTALLY_ACCEPTED_TOKENS_FILE",
    "RUNTALLY_TLS_KEY",
    "RUNTALLY_DB",
)
# Git gives these to a hook. They would point git at the hook's checkout from any other directory.
GIT_HOOK_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_QUARANTINE_PATH",
)
NOT_INHERITED = frozenset((*SECRET_VARIABLES, *GIT_HOOK_VARIABLES))
HIDDEN = "[hidden]"

_DATABASE_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://[^\s\"']+")
_URL_USER = re.compile(r"(?<=://)[^\s/@]+(?=@)")
# Hiding a shorter text would garble ordinary words and numbers.
_SHORTEST_HIDDEN = 6

_taken: dict[str, str] = {}
_secrets: frozenset[str] = frozenset()
_adding = threading.Lock()


def take_secrets() -> None:
    """Move the secret variables out of `os.environ`, which child processes inherit.

    `variable` still finds them.
    """
    for name in SECRET_VARIABLES:
        if name in os.environ:
            _taken[name] = os.environ.pop(name)


def variable(name: str) -> str:
    """The value of an environment variable, taken or not; empty if it is unset."""
    return os.environ.get(name) or _taken.get(name, "")


def set_variable(name: str, value: str) -> None:
    """Override a variable for this process alone, as a command-line option does."""
    os.environ.pop(name, None)
    _taken[name] = value


def hide(secret: str) -> None:
    """Keep this text out of logs, and out of what is stored of nodes, from now on."""
    global _secrets
    if len(secret) >= _SHORTEST_HIDDEN and secret not in _secrets:
        with _adding:
            _secrets |= {secret}


def hidden_texts() -> frozenset[str]:
    return _secrets


def redact(text: str) -> str:
    """The text without known secrets, database URLs or the credentials of any URL."""
    if "://" in text:
        text = _URL_USER.sub(HIDDEN, _DATABASE_URL.sub(HIDDEN, text))
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


@cache
def user_at_host() -> str:
    """Whom runs and imported sessions name."""
    import getpass

    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        name = str(os.getuid())
    return f"{name}@{os.uname().nodename}"
