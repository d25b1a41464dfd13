import pytest
from hypothesis import given, settings, strategies

from executor_service.expressions.references import OutputReference
from executor_service.expressions.scope import Scope
from executor_service.expressions.shell import parse_shell
from service_kit.errors import InvalidArgument

SYNTAX = [*"'\"`\\$(){}[]#<>|&;=: \n", "$(", "$((", "${", "<<E", "<<'E'", "\nE\n", "[[", "case "]


def test_comments_and_environment_variables_are_not_references():
    shell = parse_shell('# $gone.output $BASE_BRANCH\necho "$ARGUMENTS" $a.output', Scope())
    assert shell.references == (OutputReference("a"),)


@given(pieces=strategies.lists(strategies.sampled_from([*SYNTAX, "x", "$a.output "]), max_size=25))
@settings(max_examples=500)
def test_broken_text_is_left_for_bash_to_refuse(pieces):
    shell = parse_shell("".join(pieces) + "$a.output", Scope())
    assert all(f"${{{variable}}}" in shell.code for variable in shell.slots)


def test_endless_nesting_is_refused():
    with pytest.raises(InvalidArgument, match="nested too deeply"):
        parse_shell("$(" * 5000 + "$a.output", Scope())
