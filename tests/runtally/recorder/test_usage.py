import math
from types import SimpleNamespace

import pytest
from anthropic.types.beta import BetaMessage
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from runtally.recorder.usage import usages_of
from runtally_api.accounting.v1.events_pb2 import Usage
from service_kit.errors import InvalidArgument

LEGS = ("input_tokens", "output_tokens", "cache_read_tokens", "reasoning_tokens")


def usage_of(*arguments):
    (usage,) = usages_of(*arguments)
    return usage


@pytest.mark.parametrize(
    "counts",
    [
        {
            "input_tokens": 20,
            "output_tokens": 9,
            "cache_read_input_tokens": 80,
            "output_tokens_details": {"thinking_tokens": 4},
        },
        {
            "prompt_tokens": 100,
            "completion_tokens": 9,
            "prompt_tokens_details": {"cached_tokens": 80},
            "completion_tokens_details": {"reasoning_tokens": 4},
        },
        {
            "input_tokens": 100,
            "output_tokens": 9,
            "input_tokens_details": {"cached_tokens": 80},
            "output_tokens_details": {"reasoning_tokens": 4},
        },
        {"input_tokens": 100, "output_tokens": 9, "cache_read_tokens": 80, "reasoning_tokens": 4},
    ],
)
def test_each_api_gives_the_same_figures(counts):
    for usage in (usage_of(counts, "m"), usage_of({"model": "m", "usage": counts}, "asked-for")):
        assert [usage.model, *(getattr(usage, leg) for leg in LEGS)] == ["m", 100, 9, 80, 4]


def test_cache_writes_that_a_gateway_reports_are_kept_apart_for_their_price():
    counts = {"prompt_tokens": 100, "completion_tokens": 9, "cache_creation_input_tokens": 70}
    usage = usage_of(counts | {"prompt_tokens_details": {"cached_tokens": 20}}, "m")
    assert (usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens) == (100, 20, 70)


def test_what_is_missing_or_wrong_is_left_for_accounting_to_judge():
    assert not usage_of(None).ListFields()
    assert not usage_of({"model": "m", "usage": None}).HasField("input_tokens")
    assert math.isnan(usage_of({"input_tokens": "many", "output_tokens": 1}).input_tokens)
    with pytest.raises(InvalidArgument, match="cannot read usage from a str"):
        usage_of("40/4")


def test_a_web_search_is_a_fee_beside_the_tokens():
    counts = {"input_tokens": 40, "output_tokens": 4}

    def anthropic(searches):
        return usage_of(counts | {"server_tool_use": {"web_search_requests": searches}})

    def openai(kind):
        return usage_of(SimpleNamespace(usage=counts, output=[SimpleNamespace(type=kind)]))

    assert (anthropic(2).other_fees, openai("web_search_call").other_fees) == (True, True)
    assert (anthropic(0).other_fees, openai("message").other_fees) == (False, False)


@pytest.mark.parametrize(
    "reported",
    [
        CreateEmbeddingResponse.construct(
            object="list", data=[], usage={"prompt_tokens": 800, "total_tokens": 800}
        ),
        {"prompt_tokens": 800, "total_tokens": 800},
        {"object": "list", "usage": {"total_tokens": 800}},
    ],
)
def test_embeddings_count_their_input(reported):
    assert usage_of(reported, "m") == Usage(model="m", input_tokens=800, output_tokens=0)


def test_a_missing_output_count_is_not_taken_for_embeddings():
    for counts in ({"prompt_tokens": 800}, {"prompt_tokens": 800, "total_tokens": 900}):
        assert not usage_of(counts).HasField("output_tokens")


def test_the_tier_and_the_seller_are_read_from_the_response():
    counts = {"prompt_tokens": 40, "completion_tokens": 4}
    chat = usage_of(ChatCompletion.construct(model="m", service_tier="flex", usage=counts))
    counts = {"input_tokens": 40, "output_tokens": 4, "service_tier": "batch"}
    answer = {"id": "msg_bdrk_01", "model": "claude-opus-5", "usage": counts}
    message = usage_of(answer, "eu.anthropic.claude-opus-5")

    assert (chat.service_tier, chat.seller, chat.other_fees) == ("flex", "", False)
    assert (message.service_tier, message.seller, message.other_fees) == ("batch", "aws", False)
    assert message.model == "eu.anthropic.claude-opus-5"


def test_each_model_of_a_fallback_is_counted():
    answered = {"input_tokens": 412, "output_tokens": 264}
    iterations = [
        {"type": "message", "model": "first", "input_tokens": 535, "output_tokens": 0},
        {"type": "fallback_message", "model": "second", **answered},
    ]
    trigger = {"type": "refusal", "category": "cyber"}
    message = BetaMessage.construct(
        model="second",
        stop_reason="end_turn",
        content=[{"type": "fallback", "from": {"model": "first"}, "trigger": trigger}],
        usage=answered | {"iterations": iterations},
    )

    assert usages_of(message) == [
        Usage(model="second", **answered),
        Usage(model="first", input_tokens=535, output_tokens=0, unbilled=True),
    ]
