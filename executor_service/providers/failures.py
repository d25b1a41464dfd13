"""Errors worded so that the engine, which classes them by their text, retries the right ones."""

import re

from executor_service.graph.outcomes import Failed
from executor_service.providers.news import well_formed
from executor_service.providers.registry import get_provider
from service_kit.environment import redact
from service_kit.extras import install_command

REFUSED_LOGIN = (401, 403)

_LONGEST_DETAIL = 1000
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_OUT_OF_CREDIT = ("insufficient_quota", "exceeded your current quota", "credit balance")


def no_login(provider: str) -> Failed:
    hint = get_provider(provider).login_hint
    return Failed(f"authentication failed: {provider} has no login or key; {hint}")


def unsupported_sdk(provider: str, ability: str) -> Failed:
    return Failed(
        f"{provider}: the installed SDK cannot {ability}; to get a version that can, "
        f"run `{install_command(provider)}`"
    )


def refused(provider: str, status: int | None, detail: str) -> Failed:
    """The provider answered with an error, and with this HTTP status if it is known."""
    detail = _brief(detail)
    if status == 401:
        hint = get_provider(provider).login_hint
        return Failed(f"authentication failed: {provider} was refused ({detail}); {hint}")
    if status == 403:
        return Failed(f"{provider}: forbidden: {detail}")
    if status == 402 or any(sign in detail.lower() for sign in _OUT_OF_CREDIT):
        return out_of_credit(provider, detail)
    if status == 429:
        return Failed(f"{provider}: rate limit: {detail}")
    if status and (status >= 500 or status == 408):
        return Failed(f"{provider}: the server is overloaded or down: {detail}")
    return Failed(f"{provider}: {detail}")


def out_of_credit(provider: str, detail: str) -> Failed:
    return Failed(f"{provider}: usage limit reached: {_brief(detail)}")


def disconnected(provider: str, detail: str) -> Failed:
    return Failed(f"{provider}: network error: {_brief(detail)}")


def crashed(provider: str, exit_code: int | None, stderr: str) -> Failed:
    code = "unknown" if exit_code is None else exit_code
    last_words = _brief(redact(stderr)[-_LONGEST_DETAIL:])
    return Failed(f"{provider} exited with code {code}: {last_words}".removesuffix(": "))


def _brief(detail: str) -> str:
    return " ".join(_COLOUR.sub("", well_formed(redact(detail)[:_LONGEST_DETAIL])).split())
