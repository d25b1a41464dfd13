from math import isnan

from executor_service.engine.usage_file import UsageFile

LINE = b'{"model": "m", "input_tokens": 40, "output_tokens": 4}'


def counts(reports):
    return [(u.response_id, "bad" if isnan(u.input_tokens) else u.input_tokens) for u in reports]


def test_a_file_as_people_write_it(tmp_path):
    path = tmp_path / "usage"
    path.write_bytes(b"\xef\xbb\xbf" + LINE + b"\r\n\r\n  " + LINE + b"\nnot json\n[1]\n" + LINE)
    assert counts(UsageFile(path).read_rest()) == [
        ("line 1", 40),
        ("line 3", 40),
        ("line 4", "bad"),
        ("line 5", "bad"),
        ("line 6", 40),
    ]


def test_a_line_is_read_once_it_is_whole(tmp_path):
    reader = UsageFile(tmp_path / "usage")
    assert counts(reader.read_some()) == []
    reader.path.write_bytes(LINE[:20])
    assert counts(reader.read_some()) == []
    reader.path.write_bytes(LINE + b"\n")
    assert counts(reader.read_some()) == [("line 1", 40)]
    assert counts(reader.read_rest()) == [] and not reader.was_overwritten()


def test_anthropics_own_cache_fields_show_that_the_input_is_short(tmp_path):
    path = tmp_path / "usage"
    line = '{"input_tokens": 4, "output_tokens": 4, "cache_%s_input_tokens": %d}\n'
    path.write_text(line % ("read", 9000) + line % ("creation", 9000) + line % ("read", 0))
    assert [usage.partial for usage in UsageFile(path).read_rest()] == [True, True, False]


def test_overwriting_is_noticed(tmp_path):
    reader = UsageFile(tmp_path / "usage")
    reader.path.write_bytes(LINE + b"\n")
    list(reader.read_some())
    reader.path.write_bytes(LINE.replace(b"40", b"60") + b"\n")
    assert reader.was_overwritten()
