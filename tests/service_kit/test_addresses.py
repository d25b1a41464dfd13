import pytest

from service_kit.addresses import TcpAddress
from service_kit.errors import InvalidArgument


@pytest.mark.parametrize(
    ("text", "written", "is_loopback"),
    [
        ("50051", "127.0.0.1:50051", True),
        (":50051", "127.0.0.1:50051", True),
        (" localhost:1 ", "localhost:1", True),
        ("[::1]:1", "[::1]:1", True),
        ("[::]:1", "[::]:1", False),
        ("0.0.0.0:1", "0.0.0.0:1", False),
        ("127.0.0.1.example:1", "127.0.0.1.example:1", False),
    ],
)
def test_addresses(text, written, is_loopback):
    address = TcpAddress.parse(text)
    assert (str(address), address.is_loopback) == (written, is_loopback)


@pytest.mark.parametrize("text", ["", "localhost", "host:65536", "http://host:1", "::1", "a b:1"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(InvalidArgument, match="HOST:PORT"):
        TcpAddress.parse(text)
