"""A real `runtally ui`, and Chromium."""

import re
from contextlib import contextmanager

import requests
from playwright.sync_api import sync_playwright

from tests.support.programs import require_program
from tests.support.waiting import free_port, wait_until


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=require_program("chromium"), args=["--disable-gpu", "--disable-quic"]
        )


class Dashboard:
    """It keeps its port when it starts again."""

    def __init__(self, cli):
        self._cli = cli
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"

    def start(self, *arguments):
        # The "browser" prints the address that it is given.
        command = ["ui", "--listen", self.address, *arguments]
        self.process = self._cli.spawn(*command, env={"BROWSER": 'sh -c "echo opened %s >&2"'})
        wait_until(lambda: self.process.stdout or not self.process.alive, what="the address")
        assert self.process.alive, self.process.stderr
        return self

    @property
    def link(self):
        """The one that has not been used."""
        return re.findall(r"\S+\?key=\S+", self.process.stdout + self.process.stderr)[-1]

    def session(self):
        """An HTTP client with no key. It names the dashboard's origin, as its pages do."""
        session = requests.Session()
        session.trust_env = False
        session.headers["origin"] = self.url
        return session

    def signed_in(self):
        """An HTTP client that has used the link, and the address under which its pages lie."""
        session = self.session()
        home, _, session.headers["x-proof"] = session.get(self.link).url.partition("#proof=")
        return session, home.removesuffix("/")
