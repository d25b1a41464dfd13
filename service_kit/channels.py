"""Client channels, with the token and TLS settings of the RUNTALLY_* variables.

An address is `unix:PATH`, `HOST:PORT`, or several of those with commas. Calls go round-robin over
every IP address behind it. `rpc_errors` turns a failed call back into its RuntallyError.
"""

import socket
from collections.abc import Callable, Sequence
from typing import Any, cast

import grpc

from service_kit.addresses import TcpAddress, is_unix_socket
from service_kit.environment import variable
from service_kit.errors import Unavailable
from service_kit.grpc_setup import forget_grpc_settings
from service_kit.statuses import from_rpc_error, rpc_errors

__all__ = ["MAX_MESSAGE_BYTES", "from_rpc_error", "open_aio_channel", "open_channel", "rpc_errors"]

MAX_MESSAGE_BYTES = 64 * 1024 * 1024

_OPTIONS: dict[str, int | str] = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_metadata_size": 64 * 1024,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Otherwise a new channel inherits the backoff of an older one to the same address.
    "grpc.use_local_subchannel_pool": 1,
}
_TCP_OPTIONS: dict[str, int | str] = {
    "grpc.lb_policy_name": "round_robin",
    # If a server stops just as a connection opens, gRPC's own retry can spin for ever.
    "grpc.enable_retries": 0,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # Despite its name, this is how long one attempt to connect may take.
    "grpc.min_reconnect_backoff_ms": 5000,
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
}


def open_channel(address: str, *, token: str = "") -> grpc.Channel:
    return cast("grpc.Channel", _open(grpc, address, token, _OPTIONS))


def open_aio_channel(address: str, *, token: str = "", any_size: bool = False) -> grpc.aio.Channel:
    """With `any_size` it receives messages larger than MAX_MESSAGE_BYTES too."""
    options = _OPTIONS | ({"grpc.max_receive_message_length": -1} if any_size else {})
    return cast("grpc.aio.Channel", _open(grpc.aio, address, token, options))


def _open(api: Any, address: str, token: str, options: dict[str, int | str]) -> Any:
    if is_unix_socket(address):
        # The socket's file permissions are its access control.
        channel = api.insecure_channel(address, [*options.items(), ("grpc.enable_http_proxy", 0)])
    else:
        channel = _open_tcp(api, address, token, options)
    forget_grpc_settings()
    return channel


def _open_tcp(api: Any, address: str, token: str, options: dict[str, int | str]) -> Any:
    from service_kit.tls import client_credentials, plaintext_allowed
    from service_kit.tokens import checked_token, own_token

    peers = [TcpAddress.parse(part) for part in address.split(",")]
    local = all(peer.is_loopback for peer in peers)
    options = {**options, **_TCP_OPTIONS, "grpc.enable_http_proxy": int(not local)}
    if name := variable("RUNTALLY_TLS_SERVER_NAME"):
        options["grpc.default_authority"] = name
    elif len(peers) > 1:
        options["grpc.default_authority"] = str(peers[0])
    if token:
        checked_token(token, "token")
    current_token = (lambda: token) if token else own_token(local=local)
    if variable("RUNTALLY_TLS_CA") or not (local or plaintext_allowed()):
        channel = api.secure_channel(_target(peers), client_credentials(), list(options.items()))
    else:
        channel = api.insecure_channel(_target(peers), list(options.items()))
    return _WithToken(channel, current_token) if current_token else channel


def _target(peers: Sequence[TcpAddress]) -> str:
    if len(peers) == 1:
        return f"dns:///{peers[0]}"
    # gRPC takes a list only of IP addresses of one family, so these names are resolved once.
    for family, scheme in ((socket.AF_INET, "ipv4"), (socket.AF_INET6, "ipv6")):
        try:
            found = [socket.getaddrinfo(peer.host, peer.port, family)[0][4] for peer in peers]
        except (OSError, UnicodeError):
            continue
        return f"{scheme}:" + ",".join(
            str(TcpAddress(str(ip), int(port))) for ip, port, *_ in found
        )
    raise Unavailable(f"cannot resolve all of {', '.join(map(str, peers))} in one IP family")


class _WithToken:
    """A sync or aio channel that adds the token to each call.

    gRPC's call credentials need TLS, and its interceptors cost a task or two per call.
    """

    def __init__(self, channel: Any, token: Callable[[], str]) -> None:
        self._channel, self._token = channel, token

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._channel, name)
        if name not in {"unary_unary", "unary_stream", "stream_unary", "stream_stream"}:
            return found
        return lambda *args, **kwargs: _MethodWithToken(found(*args, **kwargs), self._token)

    def __enter__(self) -> "_WithToken":
        return self

    def __exit__(self, *_error: object) -> None:
        self._channel.close()

    async def __aenter__(self) -> "_WithToken":
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self._channel.close()


class _MethodWithToken:
    def __init__(self, method: Any, token: Callable[[], str]) -> None:
        self._method, self._token = method, token

    def __call__(self, *args: Any, metadata: Any = None, **kwargs: Any) -> Any:
        if token := self._token():
            metadata = (*(metadata or ()), ("authorization", f"Bearer {token}"))
        return self._method(*args, metadata=metadata, **kwargs)

    def __getattr__(self, name: str) -> "_MethodWithToken":
        """The sync variants `future` and `with_call`."""
        return _MethodWithToken(getattr(self._method, name), self._token)
