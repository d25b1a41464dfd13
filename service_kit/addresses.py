"""The addresses that users type: `HOST:PORT`, `[IPV6]:PORT`, a port alone, or `unix:PATH`."""

import ipaddress
import re
import socket
from dataclasses import dataclass

from service_kit.errors import FailedPrecondition, InvalidArgument

_HOST_AND_PORT = re.compile(r"(?:(\[[0-9A-Fa-f:.]+\]|[\w.-]*):)?([0-9]{1,5})", re.ASCII)


def is_unix_socket(address: str) -> bool:
    return address.startswith("unix:")


@dataclass(frozen=True)
class TcpAddress:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "TcpAddress":
        """Without a host it is on loopback."""
        match = _HOST_AND_PORT.fullmatch(text.strip())
        if not match or int(match[2]) > 65535:
            raise InvalidArgument(
                f"{text!r} is not an address; write HOST:PORT, as 127.0.0.1:50051"
            )
        return cls((match[1] or "127.0.0.1").strip("[]"), int(match[2]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        bound = socket.socket(family)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            bound.bind((self.host, self.port))
        except OSError as error:
            bound.close()
            raise FailedPrecondition(f"cannot listen on {self}: {error.strerror}") from error
        return bound

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
