import pytest

from executor_service.expressions.conditions import parse_when
from service_kit.errors import FailedPrecondition, InvalidArgument
from tests.support.steps import make_step, scope_of

OUTPUTS = {"n": "10", "mixed": "12abc", "word": "a && b", "doc": '{"ok": true, "score": 0.75}'}
OUTPUTS["none"] = ""
SCOPE = scope_of(*OUTPUTS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$n.output > '9'", True),
        ("$n.output<=10", True),
        ("$n.output == 10.0", False),
        ("$n.output != ''", True),
        ("$doc.ok == true &&\n $doc.output.score >= -1.5\n", True),
        ("$word.output == 'a && b'", True),
        ("$n.output == 10 || $n.output == 1 && $n.output == 2", True),
        ("$n.output == 1 && $doc.gone == 1 || $INPUTS.max-tries == 3", True),
        ("$none.output < 1", False),
        ("$none.output > 0 || $n.output == 10", True),
    ],
)
def test_evaluation(text, expected):
    assert parse_when(text, SCOPE)(make_step(outputs=OUTPUTS, inputs={"max-tries": 3})) is expected


@pytest.mark.parametrize("text", ["$mixed.output > 1", "$word.output > 0 || $n.output == 10"])
def test_ordering_what_is_no_number_is_an_error(text):
    with pytest.raises(FailedPrecondition, match="is not a number"):
        parse_when(text, SCOPE)(make_step(outputs=OUTPUTS))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "$n.output",
        "$n.output = 1",
        '$n.output == "1"',
        "$n.output == yes",
        "$n.output == 12abc",
        "($n.output == 1)",
        "$n.output == 1 &&",
        "$n.a.b == 1",
        "$ARGUMENTS == 'x'",
    ],
)
def test_what_does_not_parse_is_refused(text):
    with pytest.raises(InvalidArgument, match="does not parse"):
        parse_when(text, SCOPE)
