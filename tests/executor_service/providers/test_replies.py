import pytest

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Completed, Failed
from executor_service.providers.replies import accept_reply
from executor_service.providers.request import Reply
from executor_service.providers.schemas import fit_schema

FINDING = {"type": "object", "properties": {"line": {"type": "integer"}}}
REVIEW = {
    "type": "object",
    "properties": {
        "findings": {"type": "array", "items": FINDING},
        "owner": {"type": ["string", "null"]},
    },
    "required": ["findings"],
}


@pytest.mark.parametrize("text", ["", " \n"])
def test_empty_reply_fails(text):
    assert "empty" in accept_reply(Reply(text), None).error


@pytest.mark.parametrize(
    "text",
    [
        "Credit balance is too low",
        "You've hit your session limit · resets 3am",
        "Claude AI usage limit reached|1760000000",
        "You've hit your usage limit. Upgrade to Pro, or try again at 5:10 PM.",
    ],
)
def test_notice_of_a_limit_fails_for_good(text):
    failure = Failed(f"usage limit reached: {text}", FailureKind.CREDIT)

    assert accept_reply(Reply(text), None) == failure


@pytest.mark.parametrize(
    "text",
    [
        "I fixed the message shown when the credit balance is too low.",
        "Usage limit reached is now handled",
        "Usage limit reached: resets the counter now, and has a test.",
        "Credit balance is too low. That is the text of the new banner.",
        "You've reached your retry limit.",
        "You have hit your usage limit because the loop never ends.",
    ],
)
def test_answer_about_limits_is_an_answer(text):
    assert accept_reply(Reply(text), None) == Completed(text)


def test_fenced_json_becomes_compact():
    reply = Reply('Here:\n```json\n{"findings": [ {"line": 3} ]}\n```')

    assert accept_reply(reply, REVIEW) == Completed('{"findings":[{"line":3}]}', structured=True)


@pytest.mark.parametrize("text", ["no", '{"findings": NaN}', "[" * 100_000])
def test_what_is_not_json_fails(text):
    assert accept_reply(Reply(text), REVIEW).error.endswith("it is not JSON")


def test_reference_outside_the_schema_is_not_followed(model_server):
    outcome = accept_reply(Reply("{}"), {"$ref": f"{model_server.url}/bill"})

    assert "names nothing in the schema" in outcome.error


def test_optional_keys_are_sent_as_nullable_and_come_back_absent():
    prompt, strict = fit_schema("Review.", REVIEW)
    answer = Reply('{"findings": [{"line": null}], "owner": null}')

    assert prompt == "Review." and strict["required"] == ["findings", "owner"]
    assert strict["properties"]["findings"]["items"]["additionalProperties"] is False
    assert isinstance(accept_reply(answer, strict), Completed)
    assert accept_reply(answer, REVIEW).output == '{"findings":[{}],"owner":null}'


@pytest.mark.parametrize(
    "schema",
    [{"type": "object"}, {"type": "array", "items": FINDING}, FINDING | {"minProperties": 1}],
)
def test_schema_with_no_strict_form_goes_in_the_prompt(schema):
    prompt, strict = fit_schema("Review.", schema)

    assert strict is None and prompt.startswith("Review.") and '"type"' in prompt
