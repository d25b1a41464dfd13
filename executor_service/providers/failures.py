"""A provider's failures. Their kind comes from status codes and typed fields, never from prose."""

import re
from collections.abc import Iterable

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Failed
from executor_service.providers.news import well_formed
from executor_service.providers.registry import get_provider
from service_kit.environment import redact

REFUSED_LOGIN = (401, 403)

_LONGEST_DETAIL = 1000
COLOUR = re.compile(r"\x1b\[[\d;]*m")

# The values of an error's `type`, `code` or `status`, at Anthropic, OpenAI and compatible servers.
_CODES = {
    FailureKind.CREDIT: {
        "api_key_spend_limit_exceeded",
        "billing_error",
        "billing_hard_limit_reached",
        "billing_not_active",
        "contract_spend_limit_reached",
        "credit_balance_exhausted",
        "enforced_spend_limit_reached",
        "insufficient_quota",
        "linked_organization_spend_limit_reached",
        "organization_spend_limit_exceeded",
        "organization_usage_limit_exceeded",
        "project_spend_limit_exceeded",
    },
    FailureKind.QUOTA: {"usage_limit_reached"},
    FailureKind.LOGIN: {
        "authentication_error",
        "invalid_api_key",
        "permission_error",
        "API_KEY_INVALID",
        "PERMISSION_DENIED",
        "UNAUTHENTICATED",
    },
    FailureKind.RATE_LIMITED: {
        "rate_limit_error",
        "rate_limit_exceeded",
        "slow_down",
        "RESOURCE_EXHAUSTED",
    },
    FailureKind.OVERLOADED: {
        "overloaded_error",
        "server_is_overloaded",
        "service_unavailable_error",
        "UNAVAILABLE",
    },
    FailureKind.SERVER_ERROR: {
        "api_error",
        "internal_server_error",
        "server_error",
        "timeout_error",
        "DEADLINE_EXCEEDED",
        "INTERNAL",
    },
}
_KIND_OF_STATUS = {
    401: FailureKind.LOGIN,
    402: FailureKind.CREDIT,
    403: FailureKind.LOGIN,
    408: FailureKind.SERVER_ERROR,
    429: FailureKind.RATE_LIMITED,
    503: FailureKind.OVERLOADED,
    529: FailureKind.OVERLOADED,
}
_HEADINGS = {
    FailureKind.LOGIN: "forbidden",
    FailureKind.CREDIT: "out of credit",
    FailureKind.QUOTA: "usage limit reached",
    FailureKind.RATE_LIMITED: "rate limit",
    FailureKind.OVERLOADED: "the server is overloaded or down",
    FailureKind.SERVER_ERROR: "server error",
    FailureKind.NETWORK: "network error",
}


def failed(provider: str, kind: FailureKind, detail: str, retry_at: float | None = None) -> Failed:
    """A failure whose kind the caller knows. Secrets are taken out of `detail`."""
    parts = (provider, _HEADINGS.get(kind), _brief(detail))
    return Failed(": ".join(filter(None, parts)), kind, retry_at)


def refused(
    provider: str,
    status: int | None,
    detail: str,
    *,
    codes: Iterable[str] = (),
    retry_at: float | None = None,
) -> Failed:
    """The provider answered with an error. `codes` are the values of its typed fields."""
    if status == 401:
        hint = get_provider(provider).login_hint
        error = f"authentication failed: {provider} was refused ({_brief(detail)}); {hint}"
        return Failed(error, FailureKind.LOGIN)
    return failed(provider, _kind(status, set(codes)), detail, retry_at)


def no_login(provider: str) -> Failed:
    error = f"authentication failed: {provider} has no login or key"
    return Failed(f"{error}; {get_provider(provider).login_hint}", FailureKind.LOGIN)


def out_of_credit(provider: str, detail: str) -> Failed:
    return failed(provider, FailureKind.CREDIT, detail)


def disconnected(provider: str, detail: str) -> Failed:
    return failed(provider, FailureKind.NETWORK, detail)


def crashed(provider: str, exit_code: int | None, stderr: str) -> Failed:
    code = "unknown" if exit_code is None else exit_code
    last_words = _brief(redact(stderr)[-_LONGEST_DETAIL:])
    error = f"{provider} exited with code {code}: {last_words}".removesuffix(": ")
    return Failed(error, FailureKind.CRASHED)


def _kind(status: int | None, codes: set[str]) -> FailureKind:
    named = next((kind for kind, known in _CODES.items() if known & codes), FailureKind.REJECTED)
    # An empty account and a used-up subscription both come with the status of a rate limit.
    if not status or named in (FailureKind.CREDIT, FailureKind.QUOTA):
        return named
    otherwise: FailureKind
    if status >= 500:
        otherwise = named if named is FailureKind.OVERLOADED else FailureKind.SERVER_ERROR
    else:
        # Gemini answers a wrong key with 400.
        otherwise = named if named is FailureKind.LOGIN else FailureKind.REJECTED
    return _KIND_OF_STATUS.get(status, otherwise)


def _brief(detail: str) -> str:
    return " ".join(COLOUR.sub("", well_formed(redact(detail)[:_LONGEST_DETAIL])).split())
