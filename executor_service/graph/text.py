"""Text from nodes, made fit for an event."""


def sendable(text: str) -> str:
    """Python and JSON allow half a surrogate pair; protobuf does not."""
    return text if text.isascii() else text.encode(errors="replace").decode()
