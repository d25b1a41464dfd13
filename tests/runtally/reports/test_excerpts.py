import pytest

from runtally.reports.excerpts import excerpt, no_colours, short_names, shorten


@pytest.mark.parametrize(
    "names",
    [
        [f"integration-tests-for-the-{part}-service" for part in ("billing", "account")],
        [f"check-the-migration-of-table-{number}" for number in range(200)],
        [f"{'x' * 40}{number}{'y' * 40}" for number in range(20)],
        [f"deploy-service-{a}-to-the-region-{b}-and-verify" for a in "ab" for b in "cd"],
    ],
)
def test_long_names_stay_apart(names):
    short = short_names(names, 19)
    assert len(set(short.values())) == len(names)
    assert max(map(len, short.values())) <= 19


def test_a_name_is_cut_in_the_middle():
    assert shorten("abcdefghij", 7) == "abc…hij"
    assert shorten("abcdefg", 7) == "abcdefg"


@pytest.mark.parametrize("middle", ["x" * 100_000, "x\n" * 100, "line of text\n" * 10_000])
def test_an_excerpt_has_the_start_and_the_end(middle):
    text = excerpt(f"first\n{middle}\nlast\n", 800)
    assert text.startswith("first\n") and text.endswith("\nlast") and "left out" in text
    assert len(text) < 850 and text.count("\n") <= 16


def test_only_a_terminals_codes_are_removed():
    text = "\x1b[1;31mred\x1b(B\x1b[m [0m \x1b]8;;http://a\x1b\\link\x1b]8;;\x07\x1b[2K"
    assert no_colours(text) == "red [0m link"
