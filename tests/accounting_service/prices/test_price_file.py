from pathlib import Path

import pytest

from accounting_service.prices.price_file import parse_price_file
from accounting_service.prices.source import PriceSource
from service_kit import watched_file
from service_kit.errors import InvalidArgument
from tests.support.ledger import PRICES

PATH = Path("my prices.yaml")


@pytest.mark.parametrize(
    "saved",
    [
        PRICES.encode("utf-8-sig"),
        PRICES.encode("utf-16"),
        PRICES.replace("\n", "\r\n").encode(),
        f"# café\n\n{PRICES}".replace("\n", "  \n\n").rstrip().encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved):
    assert parse_price_file(PATH, saved) == parse_price_file(PATH, PRICES.encode())


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "models:\n"])
def test_a_file_may_be_empty(text):
    assert parse_price_file(PATH, text.encode()) == {}


@pytest.mark.parametrize(
    ("lines", "line", "words"),
    [
        (["input: $3"], 3, "plain number"),
        (["input: 3", "output: -1"], 4, "`output` is '-1'"),
        (["input: .nan"], 3, "plain number"),
        (["input: 1e999999999"], 3, "plain number"),
        (["input: 0.0000000000001"], 3, "12 decimals"),
        (["input: [3]"], 3, "single value"),
        (["output: 15"], 3, "needs `input`"),
        (["input: 3", "ouput: 15"], 4, "unknown key 'ouput'"),
        (["input: 3", "input: 4"], 4, "twice"),
        (["input: 3", "from: 5 January"], 4, "YYYY-MM-DD"),
        (["input: 3", "from: 2027-02-01", "until: 2027-01-01"], 5, "before"),
        (["input: 3", "tiers: [{input: 6}]"], 4, "needs `above`"),
        (["input: 3", "tiers: [{above: 9}, {above: 8}]"], 4, "lowest"),
        (["- input: 3", "- input: 4"], 3, "own `from`"),
        (["input: 3", "  output: 15"], 4, "not valid YAML"),
    ],
)
def test_a_mistake_names_the_file_and_line(lines, line, words):
    text = "models:\n  m-5:\n" + "".join(f"    {each}\n" for each in lines)
    with pytest.raises(InvalidArgument, match=f"^my prices.yaml:{line}: ") as caught:
        parse_price_file(PATH, text.encode())
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"# caf\xe9\n", "UTF-8"), (b"- " * 2000, "nested"), (b"#" * (2**20 + 1), "at most")],
    ids=["latin-1", "deep", "large"],
)
def test_a_file_that_cannot_be_read_says_why(content, words):
    with pytest.raises(InvalidArgument, match=words):
        parse_price_file(PATH, content)


def test_a_file_is_used_once_it_exists_and_is_missed_once_it_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(watched_file, "RECHECK_SECONDS", 0)
    file = tmp_path / "late.yaml"
    source = PriceSource(file)
    assert not source.current().has_price("new", 0)
    file.write_text("models: {new: {seller: aws, input: 1}}")
    assert source.current().has_price("new", 0)
    file.unlink()
    with pytest.raises(InvalidArgument, match=r"late\.yaml"):
        source.read_now()


def test_an_edit_takes_effect_unless_it_breaks_the_file(prices_file, monkeypatch):
    monkeypatch.setattr(watched_file, "RECHECK_SECONDS", 0)
    source = PriceSource(prices_file)
    assert not source.current().has_price("new", 0)
    prices_file.write_text("models: {new: {input: 1}}")
    assert source.current().has_price("new", 0)
    prices_file.write_text("models: {new: {input: }}")
    assert source.current().has_price("new", 0)
