import pytest

from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Retry
from executor_service.graph.outcomes import Failed, Stopped, StopReason
from executor_service.graph.retries import retry_delay_seconds


@pytest.mark.parametrize(
    ("outcome", "by_default", "on_all_errors"),
    [
        (Failed("Rate limit hit"), True, True),
        (Failed("API Error: 529."), True, True),
        (Failed("HTTP503"), True, True),
        (Failed("odd"), False, True),
        (Failed("HTTP 401"), False, False),
        (Failed("timeout, then Permission denied"), False, False),
        (Failed("auth error"), False, False),
        (Failed("auth error: overloaded"), True, True),
        (Failed("line 1401: oops"), False, True),
        (Failed("line 403: oops"), False, True),
        (Failed("took 0.503 s"), False, True),
        (Failed("try again in 401ms", FailureKind.RATE_LIMITED), True, True),
        (Failed("permission denied", FailureKind.CRASHED), True, True),
        (Failed("odd", FailureKind.OVERLOADED), True, True),
        (Failed("odd", FailureKind.SERVER_ERROR), True, True),
        (Failed("odd", FailureKind.NETWORK), True, True),
        (Failed("'timeout' is a required property", FailureKind.BAD_REPLY), False, True),
        (Failed("prompt is too long: 503 tokens over", FailureKind.REJECTED), False, True),
        (Failed("rate limit", FailureKind.QUOTA, retry_at=1), False, False),
        (Failed("429", FailureKind.CREDIT), False, False),
        (Failed("timeout", FailureKind.LOGIN), False, False),
        (Stopped(StopReason.TIMEOUT, "timeout"), False, True),
        (Stopped(StopReason.IDLE_TIMEOUT, ""), False, True),
        (Stopped(StopReason.BUDGET, ""), False, False),
        (Stopped(StopReason.SUPERSEDED, ""), False, False),
    ],
)
def test_which_outcomes_are_tried_again(outcome, by_default, on_all_errors):
    delays = [retry_delay_seconds(Retry(1, 1000, flag), 1, outcome, 0) for flag in (False, True)]
    assert [delay is not None for delay in delays] == [by_default, on_all_errors]


def test_the_delay_doubles_until_the_tries_are_used_up():
    delays = [retry_delay_seconds(Retry(3, 1500), n, Failed("overloaded"), 0) for n in (1, 2, 3, 4)]
    assert delays == [1.5, 3, 6, None]


def test_the_text_of_a_model_call_s_failure_decides_nothing():
    assert retry_delay_seconds(Retry(1, 1000), 1, Failed("timeout"), 0, is_model_call=True) is None
    assert retry_delay_seconds(Retry(1, 1000, True), 1, Failed("401"), 0, is_model_call=True) == 1


@pytest.mark.parametrize(("asked", "delay"), [(-5, 3), (1, 3), (40, 40), (900, 900), (901, None)])
def test_a_wait_that_the_provider_asks_for_is_kept_up_to_fifteen_minutes(asked, delay):
    failure = Failed("slow down", FailureKind.RATE_LIMITED, retry_at=5000 + asked)

    assert retry_delay_seconds(Retry(2, 3000), 1, failure, 5000) == delay
