from executor_service.providers.codex.rollout import RolloutReader
from executor_service.providers.news import NO_USAGE


def record(turn_id, response_id="r", input_tokens=10):
    usage = {"input_tokens": input_tokens, "output_tokens": 1}
    payload = {"turn_id": turn_id, "response_id": response_id, "usage": usage}
    return {"type": "token_usage_record", "timestamp": "2027-01-05T10:00:00Z", "payload": payload}


def test_only_our_turns_count_whenever_they_are_announced():
    reader = RolloutReader("thread", "m", set())

    assert reader.read(record("inherited", "r1", 900)) == reader.read(record("ours", "r2")) == []
    assert [usage.input_tokens for usage in reader.add_turn("ours")] == [10]


def test_responses_with_the_same_id_or_none_each_count():
    reader = RolloutReader("thread", "m", set())
    reader.add_turn("t")

    news = [item for name in ("", "", "r", "r") for item in reader.read(record("t", name))]

    assert len({usage.response_id for usage in news}) == 4


def test_model_named_by_the_server_is_kept_apart_from_the_one_asked_for():
    reader = RolloutReader("thread", "asked", set())
    reader.add_turn("t")

    (before,) = reader.read(record("t", "r1"))
    reader.reroute("answered")
    (after,) = reader.read(record("t", "r2"))

    assert (before.model, before.model_assumed) == ("asked", True)
    assert (after.model, after.model_assumed) == ("answered", False)


def test_usage_still_due_when_the_conversation_goes_on_is_missed():
    def started(turn_id):
        return {"type": "event_msg", "payload": {"type": "task_started", "turn_id": turn_id}}

    def compacted(response_id):
        return {"type": "compacted", "payload": {"compaction_response_id": response_id}}

    answer, notice = (
        {"type": "response_item", "payload": {"type": "message", "role": role}}
        for role in ("assistant", "user")
    )
    for lines, news in [
        ([answer, record("t"), compacted("r")], []),
        ([answer, record("t"), compacted("another")], [NO_USAGE]),
        ([answer, started("next")], [NO_USAGE]),
        ([answer, answer, record("t"), notice], []),
        ([answer, notice], [NO_USAGE]),
    ]:
        reader = RolloutReader("thread", "m", set())
        reader.add_turn("t")
        assert [reader.read(line) for line in (started("t"), *lines)][-1] == news
