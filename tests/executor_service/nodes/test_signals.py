import pytest

from executor_service.nodes.signals import gives_signal, without_signals


@pytest.mark.parametrize(
    ("output", "signalled"),
    [
        ("<promise> fin </PROMISE> and more", True),
        ('<status kind="x">FIN</status>', True),
        ("work\n  FIN  \r\nmore", True),
        ("FIN.", True),
        ("All tests pass. FIN. !\n", True),
        ('It prints "ok." **FIN**', True),
        ("work\n\n`FIN`\n", True),
        ("so we are FIN", False),
        ("Status: UNFIN", False),
        ("Status: FIN", False),
        ("Status: NOT FIN.", False),
        ("Done. NOT_FIN", False),
        ("Done. FINE", False),
        ("Done. FIN?", False),
        ("FIN. Or not", False),
        ("see state.FIN", False),
        ("It is not... FIN", False),
        ("Later I say a word, e.g. FIN", False),
        ("<a>FIN</b> x", False),
        ("not FIN yet", False),
        ("fin", False),
    ],
)
def test_where_a_signal_counts(output, signalled):
    assert gives_signal(output, "FIN") is signalled


def test_a_signal_is_text_and_no_pattern():
    assert gives_signal("a.c{1}", "a.c{1}")
    assert not gives_signal("abc", "a.c{1}")


def test_promises_and_tagged_signals_are_removed():
    output = " a <promise>x\ny</promise>b<done>fin</done> FIN <b>kept</b> <promise>open "
    assert without_signals(output, "FIN") == "a b FIN <b>kept</b> <promise>open"


@pytest.mark.parametrize("piece", ["<promise>", "<a", "<a> ", "\n", "FIN "])
def test_a_large_awkward_output_is_no_trouble(piece):
    output = piece * 300_000 + "end"
    assert not gives_signal(output, "FIN")
    assert without_signals(output, "FIN").endswith("end")
