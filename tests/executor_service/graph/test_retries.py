import pytest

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
        (Stopped(StopReason.TIMEOUT, "timeout"), False, True),
        (Stopped(StopReason.IDLE_TIMEOUT, ""), False, True),
        (Stopped(StopReason.BUDGET, ""), False, False),
        (Stopped(StopReason.SUPERSEDED, ""), False, False),
    ],
)
def test_which_outcomes_are_tried_again(outcome, by_default, on_all_errors):
    delays = [retry_delay_seconds(Retry(1, 1000, flag), 1, outcome) for flag in (False, True)]
    assert [delay is not None for delay in delays] == [by_default, on_all_errors]


def test_the_delay_doubles_until_the_tries_are_used_up():
    delays = [retry_delay_seconds(Retry(3, 1500), n, Failed("overloaded")) for n in (1, 2, 3, 4)]
    assert delays == [1.5, 3, 6, None]
