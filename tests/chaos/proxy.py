"""A TCP proxy on loopback that can cut, refuse or hold what passes through it."""

import socket
import threading
from contextlib import suppress

from tests.support.waiting import free_port


class Proxy:
    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self.port = free_port()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._sockets = set()
        self._requests_pass, self._replies_pass = threading.Event(), threading.Event()
        self.mend()
        _in_background(self._accept)

    def cut(self):
        """End the connections that are open now."""
        for end in list(self._sockets):
            _hang_up(end)

    def sever(self):
        """End all connections, and refuse new ones."""
        self._refusing = True
        self.cut()

    def hold_replies(self):
        """The server still does what it is asked, but the client does not hear of it."""
        self._replies_pass.clear()

    def stall(self):
        """Connections stay open, and nothing arrives."""
        self._requests_pass.clear()
        self._replies_pass.clear()

    def mend(self):
        self._refusing = False
        self._requests_pass.set()
        self._replies_pass.set()

    def close(self):
        _hang_up(self._listener)
        self.cut()
        self.mend()

    def _accept(self):
        with self._listener, suppress(OSError):
            while True:
                _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with client, socket.socket() as server:
            self._sockets |= {client, server}
            if not self._refusing and server.connect_ex(self._target) == 0:
                replies = _in_background(_pump, server, client, self._replies_pass)
                _pump(client, server, self._requests_pass)
                replies.join()
            self._sockets -= {client, server}


def _pump(source, sink, passing):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(256 * 1024):
            passing.wait()
            sink.sendall(data)
    _hang_up(source)
    _hang_up(sink)


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _in_background(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
