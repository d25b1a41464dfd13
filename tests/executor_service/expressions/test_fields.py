import pytest

from executor_service.expressions.fields import follow

DOCUMENT = {"plan": {"step": {"n": 2}, "none": None}, "stem": "notes", "list": [1]}
DECLARED = {
    "plan": {"properties": {"step": {"type": "object"}, "later": {"type": "string"}}},
    "absent": {"type": ["object", "null"], "properties": {"inner": {"type": "string"}}},
    "open": {},
    "name": {"type": "string"},
}


@pytest.mark.parametrize(
    ("path", "declared", "value"),
    [
        ("plan.step.n", None, 2),
        ("plan.step", None, {"n": 2}),
        ("plan.none", None, None),
        ("stem.tar.gz", None, "notes.tar.gz"),
        ("plan.step.n.txt", None, "2.txt"),
        ("plan.step.n", DECLARED, 2),
        ("plan.later", DECLARED, ""),
        ("absent", DECLARED, ""),
        ("absent.inner", DECLARED, ""),
        ("open.any.depth", DECLARED, ""),
        ("name.txt", DECLARED, ".txt"),
    ],
)
def test_names_are_fields_within_objects_and_text_after_a_scalar(path, declared, value):
    reached = follow(DOCUMENT, path.split("."), declared)
    assert (reached.complaint, reached.with_rest_as_text()) == ("", value)


@pytest.mark.parametrize(
    ("path", "declared", "complaint"),
    [
        ("plan.stpe", None, "gave no field 'stpe'"),
        ("plan.none.x", None, "gave no object that holds 'x'"),
        ("list.length", None, "gave no object that holds 'length'"),
        ("plan.none", DECLARED, "declares no field 'none'"),
        ("absent.typo", DECLARED, "declares no field 'typo'"),
        ("plan.step.m", DECLARED, "gave no field 'm'"),
    ],
)
def test_a_field_that_is_not_there_is_named(path, declared, complaint):
    assert complaint in follow(DOCUMENT, path.split("."), declared).complaint
