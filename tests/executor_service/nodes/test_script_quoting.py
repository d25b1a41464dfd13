"""A value reaches real Python and bun as exactly its text from every literal, and never runs."""

import asyncio
import json

import pytest
from hypothesis import example, given, settings

from service_kit.errors import InvalidArgument
from tests.support.awkward_text import AWKWARD_TEXT, FIVE_MEGABYTES, NASTIEST, assert_nothing_ran
from tests.support.programs import require_program
from tests.support.steps import load_node, run_node

# Each is an expression for `<VALUE>`, with § standing for the reference.
PYTHON = [
    "'<§>'",
    '"<§>"',
    "'''<§>'''",
    '"""\\\n<§>"""',
    "r'<§>'",
    "b'<§>'.decode()",
    "rb'\\d<§>'.decode()[2:]",
    "'<' '§' \">\"",
    "f'<§{chr(62)}'",
    "rf'''{{<§>'''[1:]",
    """f"<{'§'}>\"""",
    "f'<{$b.output.text}>'",
    "'<' + $b.output.text + '>'",
    "next(iter({'<§>': 1}))",
    "(  # it's § \n'<§>')",
]
JAVASCRIPT = [
    "'<§>'",
    '"\\x3c§\\u003e"',
    "'é\\\\<§>'.slice(2)",
    "`<§>`",
    "`$<§>`.slice(1)",
    "`$§>`.replace('$', '<')",
    "String.raw`<§>`",
    "`<${'§'}>`",
    "`${`<§`}>`",
    "`<${$b.output.text}>`",
    "'<' + ($b.output.text as string) + '>'",
    "Object.keys({ '<§>': 1 })[0]",
    "/* it's § */ '<§>' // \"§\n",
    "/['\"`]/.test('') || '<§>'",
    "(() => { let v = 1\n'<§>'.split().forEach((each) => { v = each })\nreturn v })()",
]
JAVASCRIPT_PATTERN = "/^\\/§$/u.test('/§') && !/^§$/.test('x§') && '<§>'"
PRINT_ALL = {
    "uv": "import json\nprint(json.dumps([{}]))",
    "bun": "await Bun.write(Bun.stdout, JSON.stringify([{}]))",
}


def run_script(runtime, code, directory, outputs):
    require_program(runtime)
    outcome = asyncio.run(run_node({"script": code, "runtime": runtime}, directory, outputs))
    assert_nothing_ran(directory)
    assert hasattr(outcome, "output"), outcome
    return outcome.output


def run_positions(runtime, positions, value, directory):
    code = PRINT_ALL[runtime].format(",\n".join(positions)).replace("§", "$a.output")
    outputs = {"a": value, "b": json.dumps({"text": value})}
    results = json.loads(run_script(runtime, code, directory, outputs))
    expected = f"<{value}>"
    wrong = [each for each, result in zip(positions, results, strict=True) if result != expected]
    assert not wrong


@pytest.mark.parametrize(
    ("runtime", "positions"), [("uv", PYTHON), ("bun", [*JAVASCRIPT, JAVASCRIPT_PATTERN])]
)
@given(value=AWKWARD_TEXT)
@example(value="")
@example(value=NASTIEST + "\0")
@settings(max_examples=20)
def test_any_value_arrives_from_every_literal(runtime, positions, value, tmp_path_factory):
    run_positions(runtime, positions, value, tmp_path_factory.mktemp(runtime))


@pytest.mark.parametrize(("runtime", "positions"), [("uv", PYTHON), ("bun", JAVASCRIPT)])
def test_five_megabytes_arrive(runtime, positions, tmp_path):
    run_positions(runtime, positions[::4], FIVE_MEGABYTES, tmp_path)


@pytest.mark.parametrize("runtime", ["uv", "bun"])
def test_in_code_a_reference_is_a_value(runtime, tmp_path):
    document = {"n": 7, "digits": "7", "yes": True, "none": None, "__proto__": [1.5]}
    attack = "open('ran', 'w') || require('fs').writeFileSync('ran', '')"
    fields = [f"$a.output.{name}" for name in document]
    code = PRINT_ALL[runtime].format(", ".join(["$a.output", *fields, "$b.output", "$WORKFLOW_ID"]))
    output = run_script(runtime, code, tmp_path, {"a": json.dumps(document), "b": attack})
    assert json.loads(output) == [document, *document.values(), attack, "run-1"]


def test_a_static_import_of_a_reference_is_refused_at_load():
    with pytest.raises(InvalidArgument, match="await import"):
        load_node({"script": "import x from '$ARTIFACTS_DIR/x.json'", "runtime": "bun"})
