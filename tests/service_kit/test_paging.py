import pytest
from hypothesis import given
from hypothesis import strategies as st

from service_kit.errors import InvalidArgument
from service_kit.paging import decode_page_token, encode_page_token, page_size

TEXT = st.text(st.characters(exclude_characters="\0", codec="utf-8"))


@given(TEXT, st.integers(-(2**63), 2**63 - 1), st.floats(-1e18, 1e18))
def test_a_position_comes_back_exactly(text, whole, real):
    token = encode_page_token(text, whole, real)
    assert decode_page_token(token, str, int, float) == (text, whole, real)


def test_no_token_is_the_first_page():
    assert decode_page_token("", int) is None


@pytest.mark.parametrize(
    "position", [(), ("a",), (1, "a"), ("a", True), ("a", 2**63), ("\0", 1), ("\ud800", 1)]
)
def test_a_position_of_another_shape_is_refused(position):
    with pytest.raises(InvalidArgument, match="page_token"):
        decode_page_token(encode_page_token(*position), str, int)


@pytest.mark.parametrize("token", ["nonsense", "é", "MQ==", "W1tb" * 50_000], ids=lambda t: t[:8])
def test_other_text_is_refused(token):
    with pytest.raises(InvalidArgument, match="page_token"):
        decode_page_token(token, int)


def test_a_page_size_has_a_default_and_a_cap():
    assert [page_size(n, default=10, maximum=50) for n in (0, 7, 51)] == [10, 7, 50]
    with pytest.raises(InvalidArgument, match="negative"):
        page_size(-1, default=10, maximum=50)
