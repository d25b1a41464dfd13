from executor_service.expressions.scope import Scope
from executor_service.expressions.scripts import parse_python


def test_a_python_comment_holds_no_reference():
    code = "  # it's $a.output\nx = '''\n# $b.output\n'''\ny = '# $c.output'\n# $d.output"
    assert [each.node for each in parse_python(code, Scope()).references] == ["b", "c"]
