"""RuntallyError to gRPC status and back."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc

from service_kit.environment import redact
from service_kit.errors import FailedPrecondition, RuntallyError

ERROR_DOMAIN = "runtally"
# A status travels in headers, twice, and clients drop headers of more than 8 KB.
_MAX_MESSAGE_BYTES = 3000
_DETAILS_HEADER = "grpc-status-details-bin"
_BY_STATUS = {kind.status: kind for kind in RuntallyError.__subclasses__()}


async def abort(context: "grpc.aio.ServicerContext[Any, Any]", error: RuntallyError) -> NoReturn:
    """End the RPC with the error's status, and an ErrorInfo whose reason names its class."""
    from google.protobuf.any_pb2 import Any as Packed
    from google.rpc import error_details_pb2, status_pb2

    code = grpc.StatusCode[error.status]
    encoded = redact(str(error)).encode(errors="backslashreplace")
    # Other bytes are sent as %XX, which is three times as long.
    limit = _MAX_MESSAGE_BYTES if encoded.isascii() else _MAX_MESSAGE_BYTES * 3 // 5
    if len(encoded) > limit:
        encoded = encoded[:limit] + b" [cut short]"
    message = encoded.decode(errors="ignore")
    reason = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(error).__name__).upper()
    detail = Packed()
    detail.Pack(
        error_details_pb2.ErrorInfo(domain=ERROR_DOMAIN, reason=reason, metadata=error.facts)
    )
    status = status_pb2.Status(code=code.value[0], message=message, details=[detail])
    await context.abort(code, message, ((_DETAILS_HEADER, status.SerializeToString()),))


def from_rpc_error(error: grpc.RpcError) -> RuntallyError:
    """The error that the server raised, or Unavailable if it was not reached."""
    status = error.code().name
    if status == "UNIMPLEMENTED":
        return FailedPrecondition(
            "the server has no such method; check that the executor's and accounting's addresses "
            "are not swapped, and that its version is not older than this one"
        )
    # A server that stops cancels the calls that it has left.
    kind = _BY_STATUS.get("UNAVAILABLE" if status == "CANCELLED" else status, RuntallyError)
    # No other status has facts, and reading them costs an import.
    facts = _facts(error) if kind is FailedPrecondition else None
    return kind(error.details() or status, facts=facts)


def _facts(error: grpc.RpcError) -> dict[str, str]:
    from google.rpc import error_details_pb2, status_pb2

    info = error_details_pb2.ErrorInfo()
    headers: Any = error.trailing_metadata() or ()
    for name, value in headers:
        if name == _DETAILS_HEADER:
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
    return dict(info.metadata)


@contextmanager
def rpc_errors() -> Iterator[None]:
    """Turn a failed RPC in the block, sync or async, into its RuntallyError."""
    try:
        yield
    except grpc.RpcError as error:
        raise from_rpc_error(error) from error
