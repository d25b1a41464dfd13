"""The stand-in model server, and an environment in which every provider talks to it."""

import os
import sys
import threading
from pathlib import Path

from tests.support.waiting import wait_until
from tests.tools.model_server import Server

CODEX_CONFIG = """\
model_provider = "standin"
web_search = "disabled"
check_for_update_on_startup = false

[model_providers.standin]
name = "standin"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"

[analytics]
enabled = false

[feedback]
enabled = false

[features]
plugins = false
apps = false
daemon_updates = false
daemon_auto_start = false
"""


class ModelServer:
    """Runs the stand-in on threads of this process. Its bill is the right answer."""

    def __enter__(self):
        self._server = Server()
        self.url = self._server.url
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_error):
        self._server.shutdown()
        self._server.server_close()

    def bill(self, tag=None):
        """`requests`, and the sums `billed` and `reported`. Their `input` excludes the cache."""
        return self._server.bill(tag)

    def requests(self, tag=None):
        return self.bill(tag)["requests"]

    def billed(self, tag=None):
        """(input, output) in our convention, where input includes the cache."""
        return _tokens(self.bill(tag)["billed"])

    def reported(self, tag=None):
        """Like `billed`, for what reached the client."""
        return _tokens(self.bill(tag)["reported"])

    def in_state(self, state, tag=None):
        return [request for request in self.requests(tag) if request["state"] == state]

    def wait_for(self, state, tag=None):
        """Block until a request is in that state, such as "hanging", and return it."""
        return wait_until(lambda: self.in_state(state, tag), what=f"a {state} request")[0]


def _tokens(legs):
    return legs["input"] + legs["cache_read"] + legs["cache_write"], legs["output"]


def scrubbed_environment(folder: Path, model_url: str) -> dict[str, str]:
    """A whole environment, with nothing of this machine's but PATH. Its homes are in `folder`."""
    home = folder / "home"
    (home / ".codex").mkdir(parents=True, exist_ok=True)
    (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(url=model_url))
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "RUNTALLY_HOME": str(folder / "runtally-home"),
        "ANTHROPIC_BASE_URL": model_url,
        "ANTHROPIC_API_KEY": "dummy",
        "OPENAI_BASE_URL": f"{model_url}/v1",
        "OPENAI_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
