"""The Codex process, for asyncio, with every notification in one queue."""

import asyncio
from contextlib import suppress
from subprocess import Popen
from typing import Any

from openai_codex.client import CodexClient, CodexConfig
from pydantic import RootModel

from executor_service.providers.request import Json

_AnyObject = RootModel[dict[str, Any]]


class Connection(CodexClient):
    """The SDK's own streams drop what belongs to other turns, and so a subagent's usage."""

    def __init__(self, config: CodexConfig) -> None:
        super().__init__(config, approval_handler=_decline)
        self._loop = asyncio.get_running_loop()
        self._process: Popen[str] | None = None
        # An exception means that the process has gone.
        self.notifications: asyncio.Queue[Json | Exception] = asyncio.Queue()

    @property
    def exit_code(self) -> int | None:
        """Known after `shut`."""
        return self._process.returncode if self._process else None

    async def open(self) -> None:
        # Not on a thread, where a stop could come between the last sweep and the start.
        self.start()
        self._process = self._proc
        await asyncio.to_thread(self.initialize)

    async def send(self, method: str, **params: Any) -> Json:
        answer = await asyncio.to_thread(self.request, method, params, response_model=_AnyObject)
        return answer.root

    async def shut(self) -> None:
        with suppress(BrokenPipeError):
            await asyncio.to_thread(self.close)

    def _read_message(self) -> dict[str, Any]:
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
