"""Claude Code's process, and its stream-json protocol."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path

from executor_service.providers.agent_process import AgentProcess, Refused
from executor_service.providers.claude.options import Launch
from executor_service.providers.request import Json

_CONTROL_SECONDS = 60
# How long a background command may keep a call waiting, with no turn and no subagent at work.
_BACKGROUND_SECONDS = 600
_PROMPT_IS_DONE = ("completed", "cancelled", "discarded")

# Every process tells us of these, under this callback id.
_OUR_EVENTS = ("SubagentStart", "PostToolBatch")
_OUR_HOOK = "runtally"


class ClaudeProcess(AgentProcess):
    def __init__(self, mark: Mapping[str, str], folder: Path, started_with: object) -> None:
        super().__init__(mark, folder, started_with)
        # Its answer to `initialize`.
        self.info: Json = {}
        # Where its last call left it: that call's session, and the totals for each model.
        self.session_id = ""
        self.totals: Mapping[str, Json] = {}
        # It says why it cannot start in a result, and then exits.
        self.last_error: Json | None = None
        # The call that is using it sets these.
        self.on_hook: Callable[[Json], Awaitable[Json]] | None = None
        self.on_complaint: Callable[[str], None] | None = None
        self._hook_responses: dict[str, Json] = {}
        self._hook_tasks: set[asyncio.Task[None]] = set()

    @property
    def can_clear(self) -> bool:
        """A project may have a command of its own named `clear`."""
        found = [each for each in self.info.get("commands", ()) if each["name"] == "clear"]
        return bool(found) and all(each.get("builtin") for each in found)

    async def open(self, launch: Launch) -> None:
        await self._start(launch.command, launch.directory, launch.env)
        hooks: dict[str, list[Json]] = {e: [{"hookCallbackIds": [_OUR_HOOK]}] for e in _OUR_EVENTS}
        for event, of_event in launch.hooks.items():
            for hook in of_event:
                self._hook_responses[name := str(len(self._hook_responses))] = hook.response
                matcher = {"matcher": hook.matcher or None, "timeout": hook.timeout_seconds}
                hooks.setdefault(event, []).append({**matcher, "hookCallbackIds": [name]})
        self.info = await self.control("initialize", hooks=hooks, **launch.initialize)

    async def control(self, subtype: str, **fields: object) -> Json:
        request = {"type": "control_request", "request": {"subtype": subtype, **fields}}
        try:
            async with asyncio.timeout(_CONTROL_SECONDS):
                answer = await self._request(lambda number: {**request, "request_id": number})
        except TimeoutError:
            raise Refused(f"it did not answer `{subtype}` in {_CONTROL_SECONDS} s") from None
        if answer["subtype"] == "error":
            raise Refused(answer.get("error"))
        return answer.get("response") or {}

    async def clear(self) -> str:
        """Leave the session for a new one, and return its id. No model is asked."""
        said = [each async for each in self.run(str(uuid.uuid4()), "/clear", is_command=True)]
        if not any(each["type"] == "conversation_reset" for each in said):
            raise Refused("it did not begin a new session")
        return str(said[-1]["session_id"])

    async def run(
        self,
        prompt_id: str,
        text: str,
        has_subagents: Callable[[], bool] = bool,
        *,
        is_command: bool = False,
    ) -> AsyncIterator[Json]:
        """Send a prompt, and give the messages until it and the turns that it led to are over."""
        self._write(
            {
                "type": "user",
                "uuid": prompt_id,
                "message": {"role": "user", "content": text},
                "parent_tool_use_id": None,
                # A prompt holds other nodes' outputs, where `/command` and `@file` are only text.
                "client_composed": not is_command,
            }
        )
        is_done = is_between_turns = tells_state = False
        with suppress(TimeoutError):
            while True:
                waits = is_between_turns and not has_subagents()
                async with asyncio.timeout(_BACKGROUND_SECONDS if waits else None):
                    message = await self.next_message()
                yield message
                match message:
                    case {"type": "result"} if not tells_state:
                        return
                    case {"type": "result"}:
                        is_between_turns = True
                        is_done |= prompt_id in message.get("user_message_uuids", [prompt_id])
                    case {"type": "system", "subtype": "init"}:
                        is_between_turns = False
                    case {"type": "command_lifecycle"} if message["command_uuid"] == prompt_id:
                        is_done |= message["state"] in _PROMPT_IS_DONE
                    case {"subtype": "session_state_changed", "state": state}:
                        tells_state = True
                        if is_done and state == "idle":
                            return

    def _take(self, message: Json) -> None:
        match message:
            case {"type": "control_response", "response": answer}:
                self._answer(answer["request_id"], answer)
            case {"type": "control_request"}:
                self._hook_tasks.add(task := asyncio.create_task(self._respond(message)))
                task.add_done_callback(self._hook_tasks.discard)
            case {"type": "result"}:
                self.last_error = message if message.get("is_error") else None
                super()._take(message)
            case {"type": _}:
                # Something has woken it since its last call.
                self.is_reusable &= message.get("state") != "running"
                super()._take(message)

    async def _respond(self, message: Json) -> None:
        request = message["request"]
        answer: Json = {"subtype": "error", "error": f"runtally has no {request['subtype']}"}
        if request["subtype"] == "hook_callback":
            response = self._hook_responses.get(request["callback_id"])
            if response is None and self.on_hook:
                response = await self.on_hook(request["input"])
            answer = {"subtype": "success", "response": response or {}}
        answer = {**answer, "request_id": message["request_id"]}
        self._write({"type": "control_response", "response": answer})

    def _take_complaint(self, line: str) -> None:
        super()._take_complaint(line)
        if self.on_complaint:
            self.on_complaint(line)
