import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor_service.workflows.yaml_text import YamlError, find_lines, parse_yaml, top_level_text


def test_scalars_follow_yaml_1_2():
    text = "[yes, No, on, 1:30, 2027-01-05, 1_000, 010, 0o10, 0x1F, -1.5e3, ~, True, '1', !!str 2]"
    words = ["yes", "No", "on", "1:30", "2027-01-05", "1_000"]
    assert parse_yaml(text) == [*words, 10, 8, 31, -1500.0, None, True, "1", "2"]


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(st.characters(max_codepoint=0x7E)),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("abc 1:"), inner),
    )
)
def test_json_reads_as_itself(value):
    assert parse_yaml(json.dumps(value)) == value


def test_anchors_and_merges():
    text = "---\nbase: &b {x: 1, y: 2}\nuse: {y: 3, <<: *b}\nsame: *b\n---\n"
    base = {"x": 1, "y": 2}
    assert parse_yaml(text) == {"base": base, "use": {"x": 1, "y": 3}, "same": base}


def aliases(width, count):
    rows = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * width)}]" for n in range(1, count)]
    return "\n".join(["a0: &a0 []", *rows])


@pytest.mark.parametrize(
    ("text", "line", "complaint"),
    [
        ("a:\n\tb: 1", 2, "not tabs"),
        ("a:\xa01\nb: 2", 2, "no-break space"),
        ("a: 'open\nb: 2\n", 3, "starts on line 1"),
        ("a: 1\n---\nb: 2", 2, "second document"),
        ("a: 1\nb: \0", 2, "not YAML"),
        ("a: !cmd x", 1, "in quotes"),
        ("a: {{name}}", 1, "in quotes"),
        ("a: &a [*a]", 1, "names no anchor"),
        ("[" * 500, 1, "nested more than 64"),
        ("[" * 1_000_000, 1, "nest"),
        (aliases(10, 30), 7, "aliases expand"),
        (aliases(1, 100), 64, "nested more than 64"),
        ("[" + "1," * 500_001 + "]", 1, "more than 500,000 values"),
    ],
    ids=lambda value: str(value)[:20].replace("\0", ""),
)
def test_bad_text_is_refused_with_its_line(text, line, complaint):
    with pytest.raises(YamlError, match=complaint) as raised:
        parse_yaml(text)
    assert raised.value.line == line


def test_lines_are_found_as_far_as_a_path_goes():
    text = "a: &x 1\nb: &x\n  - one\n  - k: {}\n    deep:\n      - 1\nc: *x\n---\n"
    paths = [(), ("b", 1), ("b", 1, "deep", 0), ("b", 1, "absent"), ("c", 1, "k")]
    assert find_lines(text, paths) == [1, 4, 6, 4, 7]


def test_a_top_level_value_is_found_without_the_rest():
    assert top_level_text("a: name\nb: {name: no}\nc: [name]\nname: yes\n}{", "name") == "yes"
    assert top_level_text("}{", "name") == ""
