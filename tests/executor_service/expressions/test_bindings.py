import pytest

from executor_service.expressions.bindings import items_of, parse_binding
from executor_service.expressions.scope import Producer, Scope, UnresolvedReference
from executor_service.expressions.templates import parse_template
from executor_service.graph.outcomes import Completed, Failed, Skipped
from service_kit.errors import InvalidArgument
from tests.support.steps import make_step, scope_of

OUTPUTS = {
    "doc": '{"n": 2, "list": [1, "a"]}',
    "list": "[1, 2]",
    "typed": Completed('{"n":2}', structured=True),
    "skipped": Skipped("when"),
    "failed": Failed("no"),
}
SCOPE = scope_of(*OUTPUTS)
STEP = make_step(outputs=OUTPUTS, inputs={"flag": True})


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("$doc.output.n", 2),
        ("n is $doc.output.n", "n is 2"),
        ("$list.output", "[1, 2]"),
        ("$typed.output", {"n": 2}),
        ("$INPUTS.flag", True),
        (["$doc.output"], ["$doc.output"]),
        (None, None),
        ({"from": "$doc.output.list", "if_skipped": 0}, [1, "a"]),
        ({"from": "$skipped.output.n", "if_skipped": None}, None),
    ],
)
def test_values_keep_their_types(written, expected):
    assert parse_binding(written, SCOPE).value(STEP) == expected


@pytest.mark.parametrize(
    "written", [{"from": "$skipped.output"}, {"from": "$failed.output", "if_skipped": 1}]
)
def test_a_source_without_a_value_fails(written):
    with pytest.raises(UnresolvedReference):
        parse_binding(written, SCOPE).value(STEP)


@pytest.mark.parametrize("written", [{"a": 1}, {"from": "text"}, {"from": "$doc.output", "x": 1}])
def test_other_mappings_are_refused(written):
    with pytest.raises(InvalidArgument, match="if_skipped"):
        parse_binding(written, SCOPE)


def test_an_output_is_parsed_once_for_all_its_readers():
    first, second = (parse_binding("$doc.output.list", SCOPE).value(STEP) for _ in range(2))
    assert first is second


def test_items_are_an_array_or_its_text():
    assert items_of(parse_binding("$list.output", SCOPE), STEP) == [1, 2]
    assert items_of(parse_binding("$doc.output.list", SCOPE), STEP) == [1, "a"]
    with pytest.raises(UnresolvedReference, match="not a JSON array"):
        items_of(parse_binding("$doc.output", SCOPE), STEP)


def test_a_block_reads_its_own_names_and_its_inputs_in_the_callers():
    block = Scope({"a": Producer("block__a")}, {"x": parse_binding("$a.output", scope_of("a"))})
    template = parse_template("$a.output $INPUTS.x", block)
    step = make_step(outputs={"a": "outer", "block__a": "inner"}, inputs={"x": "hidden"})
    assert template.render(step) == "inner outer"
