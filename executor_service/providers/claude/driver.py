"""The `claude` provider: one Claude Code process for each call."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import claude_agent_sdk as sdk

from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Failed, Stopped
from executor_service.providers import failures
from executor_service.providers.claude.debug_log import shows_lost_usage
from executor_service.providers.claude.ending import start_failure
from executor_service.providers.claude.history import ClaudeBookmark, earlier_work, first_prompt_id
from executor_service.providers.claude.options import DEBUG_LOG, claude_options
from executor_service.providers.claude.plugins import plugin_settings
from executor_service.providers.claude.reader import STRUCTURED_OUTPUT, ClaudeReader
from executor_service.providers.claude.responses import SELLERS
from executor_service.providers.claude.transcripts import Transcripts
from executor_service.providers.earlier_work import WOUND_DOWN, EarlierWork, never_began
from executor_service.providers.news import notice, publish
from executor_service.providers.programs import program_environment, supervise
from executor_service.providers.request import Json, Reply, Request
from executor_service.providers.sellers import seller_of
from executor_service.providers.session_keeping import SessionKeeper

_MCP_POLL_SECONDS = 0.05
# A budget stops a call just as a response's tools begin. One that is cut off costs a response.
_QUICK_TOOL_SECONDS = 0.25


def find_login() -> str | None:
    async def start_and_ask() -> str | None:
        client = sdk.ClaudeSDKClient(
            sdk.ClaudeAgentOptions(setting_sources=["user"], strict_mcp_config=True)
        )
        await client.connect()
        try:
            return await _login(client)
        finally:
            await client.disconnect()

    return asyncio.run(start_and_ask())


async def ask(request: Request, attempt: Attempt) -> Reply | Failed | Stopped:
    if isinstance(settings := await plugin_settings(request, attempt), Failed):
        return settings
    keeper = SessionKeeper("claude", request, attempt)
    async with keeper.keeping() as scratch:
        earlier: EarlierWork | None = EarlierWork()
        if request.goes_on:
            session = (keeper.home, request.session_id, request.output_schema is not None)
            earlier = await asyncio.to_thread(earlier_work, *session)
        if earlier is None:
            return never_began("claude", request.session_id)
        conversation = _Conversation(request, attempt, keeper, scratch, earlier, settings)
        return earlier.followed_by(await supervise(conversation, attempt))


class _Conversation:
    def __init__(
        self,
        request: Request,
        attempt: Attempt,
        keeper: SessionKeeper,
        scratch: Path,
        earlier: EarlierWork,
        settings: str | None,
    ) -> None:
        self._keeper = keeper
        self._earlier = earlier
        self._request = request
        self._attempt = attempt
        self._reader = ClaudeReader()
        self._stderr: deque[str] = deque(maxlen=20)
        self._transcripts = Transcripts(
            self._reader.subagents, lambda news: publish(attempt, self._reader.as_sold(news))
        )
        self.outcome: Reply | Failed | Stopped | None = None
        self._debug_log = scratch / DEBUG_LOG
        self._sent = False
        self._is_stopping = self._interrupted = self._interrupt_sent = self._held_back = False
        options = claude_options(request, program_environment(request, attempt), scratch)
        options["settings"] = settings
        for event in ("SubagentStart", "PreToolUse"):
            hook = sdk.HookMatcher(hooks=[self._transcripts.on_hook])
            options["hooks"].setdefault(event, []).append(hook)
        before_request = sdk.HookMatcher(hooks=[self._before_next_request])
        options["hooks"]["PostToolBatch"] = [before_request]
        self._session_id, self._prompt_id = request.session_id, str(uuid.uuid4())
        if request.fork_session or not request.session_id:
            self._session_id = options["session_id"] = str(uuid.uuid4())
            self._prompt_id = first_prompt_id(self._session_id)
        self._client = sdk.ClaudeSDKClient(sdk.ClaudeAgentOptions(**options, stderr=self._complain))

    async def talk(self) -> Reply | Failed | Stopped:
        try:
            await self._client.connect()
            if await self._is_answered():
                self.outcome = self._earlier.answer(self._session_id)
                return self.outcome
            if await _login(self._client) is None:
                return failures.no_login("claude")
            self._reader.seller = await _seller(self._client, self._request)
            if self._reader.seller == "google":
                self._reader.region = self._request.variable("CLOUD_ML_REGION")
            if self._request.options.mcp and (failure := await _mcp_failure(self._client)):
                return failure
            if failure := await _skill_failure(self._client, self._request.options.skills):
                return failure
            if self._request.session_id:
                totals = await _session_totals(self._client)
                if totals is None:
                    return failures.unsupported_sdk("claude", "tell a session's earlier usage")
                self._reader.starting_totals = totals
            await self._keeper.mark(self._bookmark)
            if self._attempt.is_winding_down:
                return WOUND_DOWN
            if not self._interrupted:
                await self._take_turn()
            self.outcome = WOUND_DOWN if self._was_held_back else self._reader.reply()
            return self.outcome
        except sdk.ResultError as error:
            return start_failure(error)
        except sdk.ProcessError as error:
            return failures.crashed("claude", error.exit_code, "\n".join(self._stderr))
        # The SDK raises a bare Exception when Claude Code refuses or ignores a control request.
        except Exception as error:
            return failures.refused("claude", None, " ".join([str(error), *self._stderr]))
        finally:
            await self._close()

    async def interrupt(self) -> None:
        self._is_stopping = True
        if self._reader.runs_plain_tools:
            await asyncio.sleep(_QUICK_TOOL_SECONDS)
        self._interrupted = True
        await self._interrupt_unless_answered()

    @property
    def _bookmark(self) -> ClaudeBookmark:
        reader = self._reader
        return ClaudeBookmark(
            self._session_id, self._prompt_id, reader.seller, reader.region, reader.model
        )

    @property
    def _was_held_back(self) -> bool:
        return self._held_back and self._reader.ended_by_hook

    async def _is_answered(self) -> bool:
        """An answer that a Stop hook may not have seen is not taken."""
        if not (self._request.takes_earlier_answer and self._earlier.is_answered):
            return False
        match await _control(self._client, subtype="get_hooks_listing"):
            case {"hooks": list(hooks)} if not self._request.options.hooks.get("Stop"):
                return all(hook.get("event") != "Stop" for hook in hooks)
        return False

    async def _before_next_request(self, event: Any, *_context: object) -> Any:
        """A subagent is left to finish, since its work would be lost."""
        answers = any(call["tool_name"] == STRUCTURED_OUTPUT for call in event["tool_calls"])
        stops = self._is_stopping or self._attempt.is_winding_down
        if not stops or answers or event.get("agent_id"):
            return {}
        self._held_back = True
        return {"continue_": False, "stopReason": WOUND_DOWN.detail}

    async def _prompt(self) -> AsyncIterator[dict[str, Any]]:
        message = {"role": "user", "content": self._request.prompt}
        yield {
            "type": "user",
            "uuid": self._prompt_id,
            "message": message,
            "parent_tool_use_id": None,
        }

    async def _interrupt_unless_answered(self) -> None:
        if self._sent and not (self._interrupt_sent or self._reader.may_have_answered):
            self._interrupt_sent = True
            self._reader.interrupt()
            await self._client.interrupt()

    async def _take_turn(self) -> None:
        self._attempt.mark_sent()
        self._sent = True
        following = asyncio.create_task(self._transcripts.follow())
        try:
            await self._client.query(self._prompt())
            async for message in self._client.receive_response():
                publish(self._attempt, self._reader.read(message, time.time()))
                await self._keeper.mark(self._bookmark)
                if self._interrupted:
                    if isinstance(message, sdk.ResultMessage):
                        break
                    await self._interrupt_unless_answered()
                if self._reader.hopeless:
                    await self._client.interrupt()
                    break
        except Exception:
            publish(self._attempt, self._reader.lose_program())
            raise
        finally:
            following.cancel()

    async def _close(self) -> None:
        try:
            await self._client.disconnect()
        finally:
            if self._sent:
                await self._settle()

    async def _settle(self) -> None:
        lost_usage = True
        try:
            # Claude Code writes its files in batches, so only now are they sure to be whole.
            await self._transcripts.read()
            request_ids = await asyncio.to_thread(self._bookmark.request_ids, self._keeper.home)
            publish(self._attempt, self._reader.name_requests(request_ids))
            lost_usage = await asyncio.to_thread(shows_lost_usage, self._debug_log)
        finally:
            doubts = self._reader.doubt_side_requests() if lost_usage else []
            publish(self._attempt, doubts + self._reader.settle())
        # The transcript would show a turn that began after the result, as for a background task.
        if (self._was_held_back or self._reader.ended_in_plain_tools) and await asyncio.to_thread(
            self._bookmark.ends_between_responses, self._keeper.home
        ):
            self._attempt.mark_between_responses()

    def _complain(self, line: str) -> None:
        self._stderr.append(line)
        publish(self._attempt, [notice(line)])


async def _login(client: sdk.ClaudeSDKClient) -> str | None:
    account = (await client.get_server_info() or {}).get("account")
    if account == {"tokenSource": "none", "apiProvider": "firstParty"}:
        return None
    keys = ("apiKeySource", "subscriptionType", "tokenSource", "apiProvider")
    sources = (str((account or {}).get(key, "none")) for key in keys)
    return next((source for source in sources if source != "none"), "Claude Code's login")


async def _seller(client: sdk.ClaudeSDKClient, request: Request) -> str:
    account = (await client.get_server_info() or {}).get("account") or {}
    cloud = SELLERS.get(account.get("apiProvider", ""))
    return cloud or seller_of(base_url=request.variable("ANTHROPIC_BASE_URL"))


async def _mcp_failure(client: sdk.ClaudeSDKClient) -> Failed | None:
    """Wait for the node's servers. Claude Code would go on without one that does not start."""
    while True:
        servers = (await client.get_mcp_status())["mcpServers"]
        for server in servers:
            if server["status"] not in ("connected", "pending"):
                reason = server.get("error") or server["status"]
                detail = f"MCP server {server['name']} did not start: {reason}"
                return failures.failed("claude", FailureKind.REJECTED, detail)
        if all(server["status"] == "connected" for server in servers):
            return None
        await asyncio.sleep(_MCP_POLL_SECONDS)


async def _session_totals(client: sdk.ClaudeSDKClient) -> Mapping[str, Json] | None:
    """Where a continued session's totals start, or None if this SDK cannot tell.

    Sending `/usage` instead would add to the session's history, and would run a project's own
    command of that name.
    """
    match await _control(client, subtype="get_usage", skip_behaviors=True):
        case {"session": {"model_usage": dict(totals)}}:
            return totals
    return None


async def _skill_failure(client: sdk.ClaudeSDKClient, asked_for: tuple[str, ...]) -> Failed | None:
    """Claude Code would go on without a skill that it does not have."""
    match asked_for and await _control(client, subtype="reload_skills"):
        case {"skills": list(skills)}:
            known = {
                name for skill in skills for name in (skill["name"], *skill.get("aliases", ()))
            }
            # A plugin's skill may be named without its plugin.
            known |= {name.rpartition(":")[2] for name in known}
            if missing := [name for name in asked_for if name not in known]:
                detail = f"it has no skill {', '.join(missing)} that the model may use"
                return failures.failed("claude", FailureKind.REJECTED, detail)
    return None


async def _control(client: sdk.ClaudeSDKClient, **request: object) -> object:
    """Make a request that the SDK has no method for. None if this SDK cannot."""
    send = getattr(getattr(client, "_query", None), "_send_control_request", None)
    return send and await send(request)
