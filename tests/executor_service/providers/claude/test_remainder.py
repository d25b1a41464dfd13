from executor_service.providers.claude.remainder import settle
from executor_service.providers.news import Short
from runtally_api.accounting.v1.events_pb2 import Usage


def seen(model, input_tokens, output_tokens, **fields):
    return Usage(model=model, input_tokens=input_tokens, output_tokens=output_tokens, **fields)


def totals(input_tokens, output_tokens, **legs):
    return {"inputTokens": input_tokens, "outputTokens": output_tokens, **legs}


def remainders(news):
    found = [item for item in news if isinstance(item, Usage) and item.remainder]
    return [(item.model, item.input_tokens, item.output_tokens) for item in found]


def test_dated_and_long_context_names_are_one_model():
    final = {"m-4[1m]": totals(150, 30), "small": totals(7, 1)}

    news = settle({}, final, [seen("m-4-20250929", 100, 20)], [], broken_off=False)

    assert remainders(news) == [("m-4-20250929", 50, 10), ("small", 7, 1)]


def test_model_renamed_by_a_gateway_is_not_counted_twice():
    final = {"us.vendor.m-4-v1:0": totals(100, 20)}

    assert settle({}, final, [seen("m-4", 100, 20)], [], broken_off=False) == []


def test_earlier_models_of_a_session_add_nothing():
    start = {"old": totals(900, 50), "m": totals(10, 1)}
    final = {"old": totals(900, 50), "m": totals(110, 21)}

    assert settle(start, final, [seen("m", 100, 20)], [], broken_off=False) == []


def test_estimated_output_is_left_out():
    news = settle({}, {"m": totals(600, 251)}, [seen("m", 100, 1)], [], broken_off=True)

    assert remainders(news) == [("m", 500, 0)] and news[0].partial


def test_output_without_a_request_is_an_estimate():
    news = settle({}, {"m": totals(100, 250)}, [], [seen("m", 100, 1)], broken_off=False)

    assert news == [Short("a subagent's response may have been cut off")]


def test_cache_reads_missing_from_the_totals_are_kept_and_the_disagreement_shown():
    response = seen("m", 40_100, 20, cache_read_tokens=40_000)

    news = settle({}, {"m": totals(100, 20)}, [response], [], broken_off=False)

    assert news == [Short("Claude Code's totals disagree with its responses")]


def test_only_this_calls_web_searches_carry_a_fee():
    def fees(searches_by_now):
        start = {"m-4": totals(0, 0, webSearchRequests=2)}
        final = {"m-4": totals(100, 20, webSearchRequests=searches_by_now)}
        return settle(start, final, [seen("m-4", 100, 20)], [], broken_off=False)

    assert fees(2) == []
    assert [(fee.other_fees, fee.input_tokens) for fee in fees(3)] == [(True, 0)]


def test_side_request_keeps_its_own_model_whatever_the_cloud_calls_it():
    haiku = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
    profile = "arn:aws:bedrock:us-east-1:1:application-inference-profile/x"
    for asked_for, answered in [
        ("us.anthropic.claude-opus-4-7", "claude-opus-4-7"),
        (profile, "claude-opus-4-7"),
        ("claude-opus-4-7", "a gateway's name"),
    ]:
        final = {
            asked_for: totals(1000, 100, canonicalModel="claude-opus-4-7"),
            haiku: totals(50_000, 100, canonicalModel="claude-haiku-4-5"),
        }
        main = [seen(answered, 1000, 100)]

        news = settle({}, final, main, [], broken_off=False, asked_for=asked_for)

        assert remainders(news) == [(haiku, 50_000, 100)] and len(news) == 1
