import json
import subprocess

from hypothesis import given, settings, strategies

from executor_service.expressions.json_values import NOT_JSON, compact_json, json_in
from tests.support.programs import require_program

EDGES = [0.0, -0.0, 8.0, 1.5, 1e-6, 1e-7, 1.5e-5, 1e16, 1e20, 1e21, 1.25e300, {"é": [1.0, "\n"]}]


@given(numbers=strategies.lists(strategies.floats(), min_size=50))
@settings(max_examples=5)
def test_values_are_written_as_javascript_writes_them(numbers):
    values = [*EDGES, *numbers]
    script = f"console.log(JSON.stringify({json.dumps(values)}))"
    written = subprocess.check_output([require_program("bun"), "-e", script], text=True)
    assert compact_json(values) == written.strip()


def test_endless_nesting_is_not_json():
    assert json_in("[" * 100_000 + "]" * 100_000) is NOT_JSON


def test_half_a_surrogate_pair_does_not_make_the_rest_unreadable():
    text = r'["cut \ud83d", "\uDE00\ud83d\ude00", "\\ud83d"]'
    assert json_in(text) == ["cut \ufffd", "\ufffd\U0001f600", r"\ud83d"]
