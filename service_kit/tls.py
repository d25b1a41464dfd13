"""TLS credentials, from the files that the RUNTALLY_TLS_* variables name."""

import ssl
from pathlib import Path

import grpc

from service_kit.environment import variable
from service_kit.errors import InvalidArgument
from service_kit.watched_file import Watched, read_file


def plaintext_allowed() -> bool:
    return variable("RUNTALLY_ALLOW_PLAINTEXT").lower() in {"1", "true", "yes"}


def client_credentials() -> grpc.ChannelCredentials:
    """Trusts RUNTALLY_TLS_CA, else the public authorities, and shows our certificate if asked."""
    key, certificate = _identity() or (None, None)
    return grpc.ssl_channel_credentials(_authorities("RUNTALLY_TLS_CA"), key, certificate)


def server_credentials(*, may_be_mutual: bool = True) -> grpc.ServerCredentials | None:
    """None without a certificate. New connections use the files as they are then."""
    mutual = may_be_mutual and bool(variable("RUNTALLY_TLS_CLIENT_CA"))
    if not _identity():
        if mutual:
            raise InvalidArgument("--tls-client-ca needs --tls-cert and --tls-key")
        return None

    def load() -> grpc.ServerCertificateConfiguration:
        identity = _identity()
        assert identity
        authorities = _authorities("RUNTALLY_TLS_CLIENT_CA")
        return grpc.ssl_server_certificate_configuration([identity], authorities)

    current = Watched(load)
    return grpc.dynamic_ssl_server_credentials(current.get(), current.get, mutual)


def server_ssl_context() -> ssl.SSLContext | None:
    """The same settings as `server_credentials`, for HTTP."""
    if not _identity():
        return None

    def load() -> ssl.SSLContext:
        _identity()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(variable("RUNTALLY_TLS_CERT"), variable("RUNTALLY_TLS_KEY"))
        if _authorities("RUNTALLY_TLS_CLIENT_CA"):
            context.load_verify_locations(variable("RUNTALLY_TLS_CLIENT_CA"))
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def use_current(connection: ssl.SSLObject | ssl.SSLSocket, _name: object, _old: object) -> None:
        connection.context = current.get()

    current = Watched(load)
    first = current.get()
    # It is called at the start of every handshake, with or without a server name.
    first.sni_callback = use_current
    return first


# gRPC reports a bad file only as a failed handshake or bind, so OpenSSL reads each one first.


def _identity() -> tuple[bytes, bytes] | None:
    key, certificate = variable("RUNTALLY_TLS_KEY"), variable("RUNTALLY_TLS_CERT")
    if not (key or certificate):
        return None
    if not (key and certificate):
        raise InvalidArgument("give RUNTALLY_TLS_CERT and RUNTALLY_TLS_KEY together")
    identity = read_file(Path(key)), read_file(Path(certificate))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InvalidArgument(
            f"{certificate} and {key} are not a PEM certificate and its unencrypted key"
        ) from error
    return identity


def _authorities(name: str) -> bytes | None:
    if not (path := variable(name)):
        return None
    certificates = read_file(Path(path))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise InvalidArgument(f"{path} holds no PEM certificate") from error
    return certificates
