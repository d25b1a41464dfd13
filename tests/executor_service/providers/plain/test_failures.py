"""Errors and unfinished answers of the plain APIs, as the stand-in sends them."""

import asyncio
import time
from email.utils import formatdate

import pytest

from executor_service.graph.failures import FailureKind as Kind
from executor_service.graph.outcomes import Completed
from executor_service.providers.plain.errors import failure_from_error
from tests.support.calls import PLAIN_APIS, RecordedAttempt, directive

NOW = 1_800_000_000
both_apis = pytest.mark.parametrize("provider", PLAIN_APIS)


@both_apis
@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"message": "try again in 401ms"}, Kind.RATE_LIMITED),
        (429, {"message": "You exceeded your current quota"}, Kind.RATE_LIMITED),
        (429, {"message": "no", "code": "insufficient_quota"}, Kind.CREDIT),
        (429, {"message": "no", "details": {"error_code": "billing_error"}}, Kind.CREDIT),
        (400, {"message": "unknown parameter: timeout"}, Kind.REJECTED),
        (400, {"message": "no", "details": [{"reason": "API_KEY_INVALID"}]}, Kind.LOGIN),
        (403, {"message": "overloaded"}, Kind.LOGIN),
        (503, {"message": "upstream said forbidden"}, Kind.OVERLOADED),
        (529, {"message": "busy"}, Kind.OVERLOADED),
        (500, {"type": "overloaded_error", "message": "busy"}, Kind.OVERLOADED),
        (500, {"type": "api_error", "message": "oops"}, Kind.SERVER_ERROR),
        (502, {"message": "bad gateway"}, Kind.SERVER_ERROR),
    ],
)
async def test_status_and_typed_fields_decide_the_kind(ask, provider, status, error, kind):
    call = await ask(provider, directive(fail=status, fail_body={"error": error}))

    assert (call.outcome.kind, call.outcome.retry_at, call.exact) == (kind, None, True)
    assert call.outcome.error.endswith(f"HTTP {status}: {error['message']}")


@both_apis
async def test_retry_after_becomes_the_retry_time(ask, provider):
    before = time.time()
    failure = (await ask(provider, directive(fail=429, retry_after=40))).outcome

    assert before + 40 <= failure.retry_at <= time.time() + 40
    assert "asked to wait 40 s" in failure.error


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "2", "retry-after-ms": "1250"}, 1.25),
        ({"retry-after": "2", "retry-after-ms": "soon"}, 2),
        ({"retry-after": formatdate(NOW + 90, usegmt=True)}, 90),
        ({"retry-after": time.asctime(time.gmtime(NOW + 90))}, 90),
        *(({"retry-after": bad}, None) for bad in ("", "-1", "nan", "inf", "soon")),
        ({"retry-after": "Fri, 15 Jan 99999999999 08:00:00 GMT"}, None),
    ],
)
def test_each_form_of_retry_after(headers, wait):
    failure = failure_from_error("openai", 503, headers, "busy", NOW)

    assert (failure.kind, failure.retry_at) == (Kind.OVERLOADED, wait and NOW + wait)


@both_apis
async def test_a_used_up_subscription_carries_its_reset_time(ask, provider, model_server):
    failure = (await ask(provider, directive(tag="A", limit_s=3600))).outcome

    assert failure.kind is Kind.QUOTA
    assert failure.retry_at == pytest.approx(time.time() + 3600, abs=60)


async def test_gemini_s_error_in_a_list_keeps_its_message_and_delay(ask):
    error = {"code": 429, "message": "Quota exceeded", "details": [{"retryDelay": "34s"}]}

    failure = (await ask("openai", directive(fail=429, fail_body=[{"error": error}]))).outcome

    assert failure.error == "openai: rate limit: asked to wait 34 s: HTTP 429: Quota exceeded"


@pytest.mark.parametrize(
    ("provider", "error", "kind"),
    [
        ("anthropic", "api_error", Kind.SERVER_ERROR),
        ("anthropic", "overloaded_error", Kind.OVERLOADED),
        ("anthropic", "rate_limit_error", Kind.RATE_LIMITED),
        ("anthropic", "invalid_request_error", Kind.REJECTED),
        ("openai", "server_error", Kind.SERVER_ERROR),
    ],
)
async def test_an_error_in_mid_stream_has_its_kind_and_is_short(ask, provider, error, kind):
    call = await ask(provider, directive(error=error))

    assert (call.outcome.kind, call.exact) == (kind, False)
    assert call.outcome.error.endswith("scripted error in mid-stream")


def test_a_gateway_s_status_in_mid_stream_gives_the_kind():
    error = {"code": 502, "message": "Provider disconnected"}

    assert failure_from_error("openai", None, {}, error, NOW).kind is Kind.SERVER_ERROR


@pytest.mark.parametrize(
    ("provider", "reason", "kind"),
    [
        ("openai", "insufficient_system_resource", Kind.SERVER_ERROR),
        ("openai", "abort", Kind.SERVER_ERROR),
        ("openai", "tool_calls", Kind.BAD_REPLY),
        ("openai", "a_reason_of_next_year", Kind.BAD_REPLY),
        ("anthropic", "server_timeout", Kind.SERVER_ERROR),
        ("anthropic", "schema_enforcement_failed", Kind.BAD_REPLY),
        ("anthropic", "pause_turn", Kind.BAD_REPLY),
        ("anthropic", "refusal", Kind.BAD_REPLY),
    ],
)
async def test_half_an_answer_fails_and_its_tokens_count(ask, provider, reason, kind):
    call = await ask(provider, directive(stop=reason, say="Half of it"))

    assert (call.outcome.kind, call.tokens, call.exact) == (kind, (100, 20), True)
    assert reason in call.outcome.error and "Half of it" not in call.outcome.error


@pytest.mark.parametrize(
    ("provider", "reason"), [("anthropic", "stop_sequence"), ("openai", "eos"), ("openai", "STOP")]
)
async def test_a_whole_answer_completes(ask, provider, reason):
    assert (await ask(provider, directive(stop=reason))).outcome == Completed("ok")


@both_apis
async def test_a_stopped_call_begins_no_request(ask, provider, model_server, monkeypatch):
    monkeypatch.setattr(RecordedAttempt, "stopped", True)

    with pytest.raises(asyncio.CancelledError):
        await ask(provider, directive())

    assert model_server.requests() == []
