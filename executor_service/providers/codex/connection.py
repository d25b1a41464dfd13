"""The Codex process, for asyncio, with every notification in one queue."""

import asyncio
import os
from contextlib import suppress
from subprocess import Popen
from typing import Any

from openai_codex.client import CodexClient, CodexConfig
from pydantic import RootModel

from executor_service.providers.request import Json

_AnyObject = RootModel[dict[str, Any]]


class UnsupportedSdk(Exception):
    """The SDK no longer reads through the private method that `Connection` overrides."""


class Connection(CodexClient):
    """The SDK's own streams drop what belongs to other turns, and so a subagent's usage."""

    def __init__(self, config: CodexConfig) -> None:
        super().__init__(config, approval_handler=_decline)
        self._loop = asyncio.get_running_loop()
        self._process: Popen[str] | None = None
        self._reading = False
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
