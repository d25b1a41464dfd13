"""The Codex process, for asyncio, with every notification in one queue."""

import asyncio
import os
import re
from collections import deque
from contextlib import suppress
from subprocess import Popen
from typing import Any

from openai_codex.client import CodexClient, CodexConfig
from pydantic import RootModel

from executor_service.providers.failures import COLOUR
from executor_service.providers.request import Json

_AnyObject = RootModel[dict[str, Any]]
# With a built-in provider, only this log tells of a request that was sent and never answered.
HTTP_LOG = "codex_http_client::client"
_LOST_REQUEST = re.compile(r"Request failed method=POST url=\S+/responses\b.* is_connect=false")


class UnsupportedSdk(Exception):
    """The SDK no longer reads through the private method that `Connection` overrides."""


class _Stderr(deque[str]):
    """Takes the lines of `HTTP_LOG` out of what Codex prints, since they hold headers."""

    lost_a_request = False

    def append(self, line: str) -> None:
        if HTTP_LOG not in line:
            super().append(line)
        elif _LOST_REQUEST.search(COLOUR.sub("", line)):
            self.lost_a_request = True


class Connection(CodexClient):
    """The SDK's own streams drop what belongs to other turns, and so a subagent's usage."""

    def __init__(self, config: CodexConfig) -> None:
        super().__init__(config, approval_handler=_decline)
        self._loop = asyncio.get_running_loop()
        self._process: Popen[str] | None = None
        self._reading = False
        self.stderr = self._stderr_lines = _Stderr(maxlen=400)
        # An exception means that the process has gone.
        self.notifications: asyncio.Queue[Json | Exception] = asyncio.Queue()

    @property
    def exit_code(self) -> int | None:
        """Known after `shut`."""
        return self._process.returncode if self._process else None

    async def open(self) -> None:
        # Codex makes its default home, but not one that is named, as on a new volume.
        if home := {**os.environ, **(self.config.env or {})}.get("CODEX_HOME"):
            await asyncio.to_thread(os.makedirs, home, 0o700, exist_ok=True)
        # Not on a thread, where a stop could come between the last sweep and the start.
        self.start()
        self._process = getattr(self, "_proc", None)
        await asyncio.to_thread(self.initialize)
        # Otherwise a turn would be paid for, and then waited on for ever.
        if not self._reading:
            raise UnsupportedSdk

    async def send(self, method: str, **params: Any) -> Json:
        answer = await asyncio.to_thread(self.request, method, params, response_model=_AnyObject)
        return answer.root

    async def shut(self) -> None:
        with suppress(BrokenPipeError):
            await asyncio.to_thread(self.close)

    def _read_message(self) -> dict[str, Any]:
        self._reading = True
        try:
            while "id" not in (message := super()._read_message()):
                self._hand_over(message)
        except Exception as error:
            self._hand_over(error)
            raise
        return message

    def _hand_over(self, item: Json | Exception) -> None:
        self._loop.call_soon_threadsafe(self.notifications.put_nowait, item)


def _decline(method: str, _params: object) -> dict[str, Any]:
    """The SDK's default accepts every request to leave the sandbox."""
    return {"action": "decline"} if "elicitation" in method else {"decision": "decline"}
