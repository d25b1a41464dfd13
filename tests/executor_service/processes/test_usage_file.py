from math import isnan

import pytest

from executor_service.processes.usage_file import UsageReader

LINE = b'{"model": "m", "input_tokens": 40, "output_tokens": 4}'


def counts(reports):
    return [(u.response_id, "bad" if isnan(u.input_tokens) else u.input_tokens) for u in reports]


def test_a_file_as_people_write_it(tmp_path):
    path = tmp_path / "usage"
    path.write_bytes(b"\xef\xbb\xbf" + LINE + b"\r\n\r\n  " + LINE + b"\nnot json\n[1]\n" + LINE)
    assert counts(UsageReader(path).read_rest()) == [
        ("line 1", 40),
        ("line 3", 40),
        ("line 4", "bad"),
        ("line 5", "bad"),
        ("line 6", 40),
    ]


def test_a_line_is_read_once_it_is_whole(tmp_path):
    reader = UsageReader(tmp_path / "usage")
    reader.path.write_bytes(LINE[:20])
    assert counts(reader.read_new()) == []
    reader.path.write_bytes(LINE + b"\n")
    assert counts(reader.read_new()) == [("line 1", 40)]
    assert counts(reader.read_rest()) == [] and not reader.overwritten


def test_anthropics_own_cache_fields_show_that_the_input_is_short(tmp_path):
    path = tmp_path / "usage"
    line = '{"input_tokens": 4, "output_tokens": 4, "cache_%s_input_tokens": %d}\n'
    path.write_text(line % ("read", 9000) + line % ("creation", 9000) + line % ("read", 0))
    assert [usage.partial for usage in UsageReader(path).read_rest()] == [True, True, False]


@pytest.mark.parametrize(("mode", "overwritten"), [("ab", False), ("wb", True)])
def test_overwriting_is_noticed_even_before_the_first_read(tmp_path, mode, overwritten):
    reader = UsageReader(tmp_path / "usage")
    reader.create()
    with reader.path.open(mode) as file:
        file.write(b"\xef\xbb\xbf" + LINE + b"\n")
    assert counts(reader.read_new()) == [("line 1", 40)]
    assert reader.overwritten == overwritten
    assert counts(UsageReader(reader.path).read_rest()) == [("line 1", 40)]


@pytest.mark.parametrize(
    ("content", "excess"),
    [
        (b"{}\n" * 1000, ""),
        (b"{}\n" * 1001, "1,000 lines that are not usage reports"),
        (b"\n" * 100_001, "100,000 lines"),
    ],
    ids=["at the limit", "stray lines", "lines"],
)
def test_limits(tmp_path, content, excess):
    reader = UsageReader(tmp_path / "usage")
    reader.path.write_bytes(content)
    list(reader.read_rest())
    assert reader.excess == excess


def test_a_report_that_was_read_still_counts_once_it_is_overwritten(tmp_path):
    reader, counted = UsageReader(tmp_path / "usage"), {}
    reader.create()
    # The last write keeps the line before it, as a script does that saves its whole list.
    for inputs in ([b"10"], [b"20"], [b"30"], [b"30", b"50"]):
        reader.path.write_bytes(b"".join(LINE.replace(b"40", each) + b"\n" for each in inputs))
        counted.update(counts(reader.read_new()))
    assert sorted(counted.values()) == [10, 20, 30, 50]
    counted.update(counts(UsageReader(reader.path).read_rest()))
    assert sum(counted.values()) == 110


def test_a_line_can_give_what_changes_its_price(tmp_path):
    path = tmp_path / "usage"
    path.write_bytes(LINE[:-1] + b', "service_tier": "flex", "seller": null, "unbilled": true}')
    (usage,) = UsageReader(path).read_rest()
    assert (usage.service_tier, usage.seller, usage.unbilled) == ("flex", "", True)
