"""Codex's app server, and its JSON-RPC protocol."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from codex_cli_bin import bundled_codex_path, bundled_path_dir  # type: ignore[import-untyped]

from executor_service.providers.agent_process import AgentProcess, Refused
from executor_service.providers.codex.settings import PROGRAM_SETTINGS
from executor_service.providers.codex.winding_down import Brake
from executor_service.providers.failures import COLOUR
from executor_service.providers.request import Json
from executor_service.providers.stored_sessions import CODEX_ORIGINATOR

# With a built-in provider, only this log tells of a request that was sent and never answered.
_HTTP_LOG = "codex_http_client::client"
_LOST_REQUEST = re.compile(r"Request failed method=POST url=\S+/responses\b.* is_connect=false")
_CLIENT = {"name": CODEX_ORIGINATOR, "title": "runtally", "version": "1"}
_CLOSE_THREAD_SECONDS = 0.5


class CodexProcess(AgentProcess):
    def __init__(self, mark: Mapping[str, str], folder: Path, started_with: object) -> None:
        super().__init__(mark, folder, started_with)
        self.brake = Brake()
        self.lost_a_request = False
        # The last policy under which its sandbox has run a command.
        self.tried_sandbox: Json | None = None

    async def open(
        self, directory: Path, env: Mapping[str, str], settings: Sequence[str] = ()
    ) -> None:
        # Codex makes its default home, but not one that is named, as on a new volume.
        if home := env.get("CODEX_HOME"):
            await asyncio.to_thread(os.makedirs, home, 0o700, exist_ok=True)
        flags = [f"--config={setting}" for setting in (*PROGRAM_SETTINGS, *settings)]
        path = os.pathsep.join(str(each) for each in (bundled_path_dir(), env.get("PATH")) if each)
        env = {**env, "PATH": path, "RUST_LOG": f"error,{_HTTP_LOG}=debug"}
        await self._start([str(bundled_codex_path()), *flags, "app-server"], directory, env)
        await self.send("initialize", clientInfo=_CLIENT, capabilities={"experimentalApi": True})
        self._write({"method": "initialized"})

    async def send(self, method: str, **params: object) -> Json:
        request = {"method": method, "params": params}
        answer = await self._request(lambda number: {**request, "id": number})
        if error := answer.get("error"):
            raise Refused(error["message"])
        result: Json = answer["result"]
        return result

    async def close_thread(self, thread_id: str) -> bool:
        """That ends its commands and MCP servers, and completes its file. False if it is slow."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_THREAD_SECONDS):
                await self.send("thread/unsubscribe", threadId=thread_id)
                while (method := (await self.next_message())["method"]) != "thread/closed":
                    if method == "turn/started":
                        return False
                return True
        return False

    def _take(self, message: Json) -> None:
        if "method" not in message:
            self._answer(message.get("id", ""), message)
        elif "id" in message:
            # It asks for an approval or for input, and nobody is there.
            key = "action" if "elicitation" in message["method"] else "decision"
            self._write({"id": message["id"], "result": {key: "decline"}})
        else:
            super()._take(message)

    def _take_complaint(self, line: str) -> None:
        """The lines of the HTTP log are not kept, since they hold headers."""
        if _HTTP_LOG not in line:
            super()._take_complaint(line)
        elif _LOST_REQUEST.search(COLOUR.sub("", line)):
            self.lost_a_request = True

    def _ask_to_exit(self, transport: asyncio.SubprocessTransport) -> None:
        super()._ask_to_exit(transport)
        if self.is_running:
            transport.terminate()
