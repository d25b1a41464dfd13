import pytest

from executor_service.nodes.signals import gives_signal, without_signals


@pytest.mark.parametrize(
    ("output", "signalled"),
    [
        ("<promise> fin </PROMISE> and more", True),
        ('<status kind="x">FIN</status>', True),
        ("No failures remain <promise>FIN</promise>", True),
        ("I did not touch the API. <promise>FIN</promise> Ask if you want more.", True),
        ("It didn't build, but now it does <promise>FIN</promise>", True),
        ("I will say <promise>FIN</promise> later.\n...\n<promise>FIN</promise>", True),
        ('{"notes": "not much", "status": "<promise>FIN</promise>"}', True),
        ("Two tests fail, so I am NOT emitting <promise>FIN</promise>.", False),
        ("I can\u2019t output `<promise>FIN</promise>`", False),
        ("When the tests pass, I'll reply with <promise>FIN</promise>", False),
        ("So no **<promise>FIN</promise>** this time", False),
        ("<promise>FIN</promise> would be premature.", False),
        ("<promise>FIN</promise> comes only once the build passes", False),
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


@pytest.mark.parametrize("piece", ["<promise>", "<a", "<a> ", "\n", "FIN ", "not <a>FIN</a> "])
def test_a_large_awkward_output_is_no_trouble(piece):
    output = piece * (1_000_000 // len(piece)) + "end"
    assert not gives_signal(output, "FIN")
    assert without_signals(output, "FIN").endswith("end")
