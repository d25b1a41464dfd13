"""Reading an API's error from its status, headers and typed fields, without I/O."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.request import Json

_CODE_FIELDS = ("type", "code", "status", "reason", "error_code")
_SUBSCRIPTION = "anthropic-ratelimit-unified"


def failure_from_error(
    provider: str, status: int | None, headers: Mapping[str, str], body: object, now: float
) -> Failed:
    """`status` is None for an error in mid-stream."""
    error = _error_object(body)
    details = error.get("details")
    listed = details if isinstance(details, list) else [details]
    parts = [error, *(part for part in listed if isinstance(part, Mapping))]
    codes = [str(part[name]) for part in parts for name in _CODE_FIELDS if part.get(name)]
    retry_at = _retry_at(headers, parts, now)
    if status == 429 and headers.get(f"{_SUBSCRIPTION}-status") == "rejected":
        codes.append("usage_limit_reached")
        retry_at = _number(headers.get(f"{_SUBSCRIPTION}-reset")) or retry_at

    detail = _message(error, body)
    if status:
        detail = f"HTTP {status}: {detail}".removesuffix(": ")
    elif 400 <= (code := _number(error.get("code")) or 0) < 600:
        # Gateways put the status here once the stream has begun.
        status = int(code)
    if retry_at and retry_at > now:
        detail = f"asked to wait {math.ceil(retry_at - now)} s: {detail}"
    return failures.refused(provider, status, detail, codes=codes, retry_at=retry_at)


def _error_object(body: object) -> Json:
    """Gemini wraps it in a list, and only one of the libraries takes it out of `error`."""
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, Mapping):
        return {}
    inner = body.get("error")
    return inner if isinstance(inner, Mapping) else body


def _message(error: Json, body: object) -> str:
    if isinstance(message := error.get("message"), str) and message:
        return message
    return body if isinstance(body, str) else json.dumps(body, ensure_ascii=False) if body else ""


def _retry_at(headers: Mapping[str, str], parts: list[Json], now: float) -> float | None:
    if resets_at := _number(parts[0].get("resets_at")):
        return resets_at
    if milliseconds := _number(headers.get("retry-after-ms")):
        return now + milliseconds / 1000
    retry_after = headers.get("retry-after", "")
    delays = [str(part.get("retryDelay")).removesuffix("s") for part in parts]
    for wait in (retry_after, parts[0].get("resets_in_seconds"), *delays):
        if seconds := _number(wait):
            return now + seconds
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return mktime_tz(date)
    return None


def _number(value: object) -> float | None:
    """None unless it is a finite number above zero."""
    with suppress(ValueError):
        if 0 < (number := float(str(value))) < math.inf:
            return number
    return None
