"""Limits on the text that the ledger keys its tables by."""

from hashlib import blake2b

from service_kit.errors import InvalidArgument

MAX_RUN_ID_BYTES = 256
MAX_NODE_ID_BYTES = 1024
MAX_ITERATION_BYTES = 256
MAX_NAME_LENGTH = 256


def check_id(field: str, text: str, max_bytes: int, required: bool = True) -> str:
    """An identity cannot be shortened without being confused with another, so it is refused."""
    if required and not text:
        raise InvalidArgument(f"{field} is required")
    if "\0" in text:
        raise InvalidArgument(f"{field} holds a NUL character")
    if len(text) * 4 > max_bytes and len(text.encode()) > max_bytes:
        raise InvalidArgument(f"{field} is longer than {max_bytes} bytes")
    return text


def check_run_id(run_id: str) -> str:
    return check_id("run_id", run_id, MAX_RUN_ID_BYTES)


def check_node(node_id: str, iteration: str) -> None:
    check_id("node_id", node_id, MAX_NODE_ID_BYTES)
    if iteration:
        check_id("iteration", iteration, MAX_ITERATION_BYTES)


def tidy_name(name: str) -> str:
    """A model, workflow or label in a form that both databases can index."""
    return name[:MAX_NAME_LENGTH].replace("\0", "\N{REPLACEMENT CHARACTER}")


def number_of(name: str) -> int:
    """A 64-bit stand-in for a name of any length."""
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), signed=True)
