"""A webhook and a mail server on loopback, which keep what they are sent."""

import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler, ThreadingTCPServer

from tests.support.waiting import wait_until


class _Receiver(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.received = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_error):
        self.shutdown()
        self.server_close()

    def wait_for(self, count):
        wait_until(lambda: len(self.received) >= count, what=f"{count} notices")
        return self.received


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        hook, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        status = hook.status
        hook.requests.append((dict(self.headers), body))
        hook.may_answer.wait()
        if status == 200:
            hook.received.append(json.loads(body))
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_arguments):
        pass


class Hook(_Receiver):
    """It refuses with another `status`, and hangs while `may_answer` is clear."""

    def __init__(self):
        super().__init__(_Post)
        self.url = f"http://127.0.0.1:{self.port}/a-path-that-is-a-password"
        self.status, self.requests, self.may_answer = 200, [], threading.Event()
        self.may_answer.set()


class _Smtp(StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                raw = b"".join(iter(self.rfile.readline, b".\r\n"))
                mail = email.message_from_bytes(raw, policy=email.policy.default)
                self.server.received.append(mail)
            self.wfile.write(b"250 ok\r\n")


class Mailbox(_Receiver):
    def __init__(self):
        super().__init__(_Smtp)
        self.url = f"mailto://127.0.0.1:{self.port}?from=runs@example.test&to=me@example.test"
