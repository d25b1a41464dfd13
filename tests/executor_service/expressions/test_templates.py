import pytest

from executor_service.expressions.references import InputReference, OutputReference
from executor_service.expressions.scope import Producer, Scope, UnresolvedReference
from executor_service.expressions.templates import parse_template
from executor_service.graph.outcomes import Completed, Failed, Skipped, Stopped, StopReason
from tests.support.steps import make_step, scope_of

OUTPUTS = {
    "doc": '{"stem": "notes", "n": 8.0, "none": null}',
    "fenced": 'Here:\n```json\n{"verdict": "ship"}\n```\n```\n{"verdict": "no"}\n```',
    "echo": "$doc.output $ARGUMENTS",
    "skipped": Skipped("when"),
    "superseded": Stopped(StopReason.SUPERSEDED, ""),
    "failed": Failed("no"),
    "timed-out": Stopped(StopReason.TIMEOUT, "slow"),
    "typed": Completed('{"none":null,"extra":1}', structured=True),
}
SCOPE = Scope(
    {name: Producer(name) for name in [*OUTPUTS, "later"]}
    | {"typed": Producer("typed", {"none": {}, "absent": {}})}
)


def render(text, variables=None, **run):
    step = make_step(outputs=OUTPUTS, variables=variables, message="$doc.output", **run)
    return parse_template(text, SCOPE).render(step)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$doc.output.stem.txt", "notes.txt"),
        ("$doc.output.n/$doc.output.none.", "8/null."),
        ("$fenced.output.verdict", "ship"),
        ("$echo.output", "$doc.output $ARGUMENTS"),
        ("$ARGUMENTS", "$doc.output"),
        ("[$skipped.output$superseded.output]", "[]"),
        ("[$typed.output.none$typed.output.absent]", "[]"),
        ("$BASE_BRANCH $BASE_BRANCH_OLD $BASE_BRANCH-x", "main $BASE_BRANCH_OLD main-x"),
        ("$HOME $1 $", "$HOME $1 $"),
        ("write $someNode.output.field", "write $someNode.output.field"),
        ("$INPUTS.paint-colour-$INPUTS.coats", "moss-[2]"),
        ("$WORKFLOW_ID $DOCS_DIR [$CONTEXT$LOOP_PREV_OUTPUT]", "run-1 docs/ []"),
        ("[$LOOP_PREV.doc.output$LOOP_PREV.doc.output.n]", "[]"),
    ],
)
def test_rendering(text, expected):
    assert render(text, inputs={"paint-colour": "moss", "coats": [2]}) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("$doc.output.gone", "no field 'gone'"),
        ("$echo.output.x", "did not give a JSON object"),
        ("$typed.output.extra", "declares no field 'extra'"),
        ("$skipped.output.x", "was skipped"),
        ("$failed.output", "failed"),
        ("$timed-out.output", "failed"),
        ("$later.output", "has not run yet"),
        ("$INPUTS.gone", "has no value"),
        ("$BASE_BRANCH", "is unknown"),
    ],
)
def test_a_reference_without_a_value_names_the_cause(text, cause):
    with pytest.raises(UnresolvedReference, match=cause):
        render(text, base_branch="")


def test_loop_and_gate_variables_come_from_the_step():
    variables = {"LOOP_PREV": {"doc": Completed('{"n": 7}')}, "REJECTION_REASON": "too long"}
    text = "$LOOP_PREV.doc.output.n $doc.output.n $REJECTION_REASON"
    assert render(text, variables) == "7 8 too long"


def test_references_are_listed_for_the_loader():
    template = parse_template("$a.output.x $LOOP_PREV.b.output $INPUTS.c", scope_of("a", "b"))
    assert template.references == (
        OutputReference("a", "x"),
        OutputReference("b", previous=True),
        InputReference("c"),
    )
