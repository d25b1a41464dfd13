"""A real server process, such as `runtally serve`, with its JSON log."""

import json
import subprocess
import tempfile
import urllib.error
import urllib.request

from tests.support.waiting import PATIENCE_SECONDS, wait_until


class ServerProcess:
    """`with ServerProcess(command, env) as server:` waits until it listens, and ends it after."""

    def __init__(self, command, env, **options):
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*map(str, command)], env=env, stdin=subprocess.DEVNULL, stderr=self._log, **options
        )

    def __enter__(self):
        try:
            listening = self.wait_for("listening")
        except BaseException:
            self.__exit__()
            raise
        self.address, self.status_address = listening["address"], listening["status"]
        return self

    def __exit__(self, *_error):
        self.process.kill()
        self.process.wait()
        self._log.close()

    def log_text(self):
        with open(self._log.name) as log:
            return log.read()

    def logged(self, event):
        whole_lines = self.log_text().split("\n")[:-1]
        lines = [json.loads(line) for line in whole_lines if line.startswith("{")]
        return [line for line in lines if line["event"] == event]

    def wait_for(self, event):
        """The first line with this event."""
        wait_until(lambda: self.logged(event) or self.process.poll() is not None, what=event)
        assert self.logged(event), f"the server ended before {event}:\n{self.log_text()}"
        return self.logged(event)[0]

    def terminate(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(PATIENCE_SECONDS)

    def get(self, path):
        """The status code and text of a page on the status port."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = direct.open(f"http://{self.status_address}{path}", timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()
