import pytest

from executor_service.providers.news import NO_USAGE, Short
from executor_service.providers.plain.readers import ChatReader, MessagesReader
from runtally_api.accounting.v1.events_pb2 import Usage


def start(**usage):
    return {"type": "message_start", "message": {"id": "r", "model": "m", "usage": usage}}


def delta(stop_reason, **usage):
    return {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}


def read(reader, *frames):
    return [item for frame in frames for item in reader.read(frame, 0)]


def test_largest_figure_of_each_leg_stands_for_the_response():
    *_, last = read(
        MessagesReader("m"),
        start(input_tokens=100, cache_read_input_tokens=5000, output_tokens=5),
        delta(None, output_tokens=5),
        delta("end_turn", input_tokens=0, cache_read_input_tokens=5000, output_tokens=180),
    )

    assert (last.input_tokens, last.cache_read_tokens, last.output_tokens) == (5100, 5000, 180)
    assert not last.partial and not last.HasField("cache_write_tokens")


def test_repeated_and_tokenless_frames_are_no_news():
    frames = [start(input_tokens=0, output_tokens=0), delta(None, input_tokens=9, output_tokens=1)]

    assert len(read(MessagesReader("m"), *frames, frames[1], {"type": "ping"})) == 1


def test_zeros_throughout_are_missing_usage():
    frames = [start(input_tokens=0, output_tokens=0), delta("end_turn", output_tokens=0)]

    assert read(MessagesReader("m"), *frames) == [NO_USAGE]


def test_end_without_final_usage_leaves_the_response_partial():
    news = read(MessagesReader("m"), start(input_tokens=9, output_tokens=1), delta("end_turn"))

    assert [usage.partial for usage in news] == [True]


def test_answer_cut_at_the_output_limit_fails_with_exact_usage():
    reader = MessagesReader("m")
    *_, last = read(reader, start(input_tokens=9), delta("max_tokens", output_tokens=32_000))

    assert "max_tokens" in reader.end()[1].error and not last.partial


@pytest.mark.parametrize("reader", [MessagesReader, ChatReader])
def test_stream_that_just_ends_is_transient_and_short(reader):
    news, outcome = reader("m").end()

    assert "network error" in outcome.error and isinstance(news[0], Short)


@pytest.mark.parametrize(
    "extra",
    [
        {"total_tokens": 1010},
        {"completion_tokens_details": {"reasoning_tokens": 800}},
        {"total_tokens": 1010, "completion_tokens_details": {"reasoning_tokens": 800}},
    ],
)
def test_thinking_billed_apart_from_the_output_is_added_to_it(extra):
    usage = {"prompt_tokens": 10, "completion_tokens": 200, **extra}
    frame = {"choices": [{"finish_reason": "stop"}], "usage": usage}

    (report,) = read(ChatReader("asked"), frame)

    assert isinstance(report, Usage) and report.output_tokens == 1000
    assert (report.model, report.model_assumed, report.partial) == ("asked", True, False)
