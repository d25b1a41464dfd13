import pytest

from executor_service.providers.news import NO_USAGE, Short
from executor_service.providers.plain.readers import ChatReader, MessagesReader
from runtally_api.accounting.v1.events_pb2 import Usage

STOP = {"finish_reason": "stop"}


def start(**usage):
    return {"type": "message_start", "message": {"id": "r", "model": "m", "usage": usage}}


def delta(stop_reason, **usage):
    return {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}


def read(reader, *frames):
    return [item for frame in frames for item in reader.read(frame, 0)]


def test_a_zero_in_a_later_frame_is_only_a_placeholder():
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


@pytest.mark.parametrize(
    ("final", "expected"),
    [
        ({"input_tokens": 1000, "cache_read_input_tokens": 99_000}, (100_000, 99_000)),
        ({"input_tokens": 0, "cache_read_input_tokens": 100_000}, (100_000, 100_000)),
        ({"input_tokens": 90_000}, (90_000, 0)),
        ({"input_tokens": None}, (100_000, 0)),
    ],
)
def test_the_last_frame_restates_the_input(final, expected):
    opening = start(input_tokens=100_000, cache_read_input_tokens=0, output_tokens=1)

    *_, last = read(MessagesReader("m"), opening, delta("end_turn", output_tokens=9, **final))

    assert (last.input_tokens, last.cache_read_tokens) == expected


@pytest.mark.parametrize(
    ("category", "output", "unbilled", "lower_bound"),
    [
        ("cyber", 0, True, False),
        (None, 0, True, False),
        ("bio", 0, False, False),
        ("cyber", 12, False, False),
        ("a_category_of_next_year", 0, True, True),
    ],
)
def test_only_some_refusals_before_any_output_are_free(category, output, unbilled, lower_bound):
    refusal = delta("refusal", output_tokens=output)
    refusal["delta"]["stop_details"] = {"type": "refusal", "category": category}

    *_, last = read(MessagesReader("m"), start(input_tokens=500, output_tokens=1), refusal)

    assert (last.input_tokens, last.output_tokens, last.partial) == (500, output, False)
    assert (last.unbilled, last.other_fees) == (unbilled, lower_bound)


def chat_answer(*choices):
    reader = ChatReader("m")
    read(reader, *({"choices": [choice]} for choice in choices), {"choices": [STOP]})
    return reader.end()[1]


def test_mistral_s_list_of_parts_gives_its_text_without_its_thinking():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    contents = [thinking], [thinking, {"type": "text", "text": "4"}], "2"

    assert chat_answer(*({"delta": {"content": content}} for content in contents)).text == "42"


@pytest.mark.parametrize(
    ("choice", "reason"),
    [({"delta": {"refusal": "I cannot."}}, "refusal"), ({"finish_reason": "length"}, "length")],
)
def test_a_closing_stop_does_not_hide_an_unfinished_answer(choice, reason):
    assert reason in chat_answer({"delta": {"content": "First, "}}, choice).error
