"""The `claude` provider: one Claude Code process for each call."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import claude_agent_sdk as sdk

from executor_service.graph.contexts import Attempt
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.claude.debug_log import shows_lost_usage
from executor_service.providers.claude.options import DEBUG_LOG, claude_options
from executor_service.providers.claude.reader import ClaudeReader
from executor_service.providers.news import Short, notice, publish
from executor_service.providers.programs import supervise
from executor_service.providers.request import Json, Reply, Request
from executor_service.providers.session_files import SessionFile


def find_login() -> str | None:
    async def start_and_ask() -> str | None:
        client = sdk.ClaudeSDKClient(sdk.ClaudeAgentOptions(setting_sources=["user"]))
        await client.connect()
        try:
            return await _login(client)
        finally:
            await client.disconnect()

    return asyncio.run(start_and_ask())


async def ask(request: Request, attempt: Attempt) -> Reply | Failed:
    with TemporaryDirectory(prefix="runtally-") as scratch:
        return await supervise(_Conversation(request, attempt, Path(scratch)), attempt)


class _Conversation:
    def __init__(self, request: Request, attempt: Attempt, scratch: Path) -> None:
        self._request = request
        self._attempt = attempt
        self._reader = ClaudeReader()
        self._stderr: deque[str] = deque(maxlen=20)
        self._transcripts: set[str] = set()
        self._debug_log = scratch / DEBUG_LOG
        self._sent = False
        self._interrupted = False
        options = claude_options(request, attempt.process_mark, scratch)
        self._client = sdk.ClaudeSDKClient(sdk.ClaudeAgentOptions(**options, stderr=self._complain))

    async def talk(self) -> Reply | Failed:
        try:
            await self._client.connect()
            if await _login(self._client) is None:
                return failures.no_login("claude")
            if self._request.session_id:
                totals = await _session_totals(self._client)
                if totals is None:
                    return failures.unsupported_sdk("claude", "tell a session's earlier usage")
                self._reader.starting_totals = totals
            if not self._interrupted:
                await self._take_turn()
            return self._reader.reply()
        except sdk.ResultError as error:
            return failures.refused("claude", error.api_error_status, "; ".join(error.errors))
        except sdk.ProcessError as error:
            return failures.crashed("claude", error.exit_code, "\n".join(self._stderr))
        # The SDK raises a bare Exception when Claude Code refuses or ignores a control request.
        except Exception as error:
            return failures.refused("claude", None, " ".join([str(error), *self._stderr]))
        finally:
            await self._close()

    async def interrupt(self) -> None:
        self._interrupted = True
        self._reader.interrupt()
        if self._sent:
            await self._client.interrupt()

    async def _take_turn(self) -> None:
        self._attempt.mark_sent()
        self._sent = True
        try:
            await self._client.query(self._request.prompt)
            async for message in self._client.receive_response():
                publish(self._attempt, self._reader.read(message, time.time()))
                if path := self._reader.subagent_transcript(message):
                    self._transcripts.add(path)
                    await self._read_transcript(path)
                if self._interrupted and isinstance(message, sdk.ResultMessage):
                    break
                if self._reader.hopeless:
                    await self._client.interrupt()
                    break
        except Exception:
            self._reader.interrupt()
            publish(self._attempt, [Short("Claude Code ended in mid-call")])
            raise

    async def _read_transcript(self, path: str) -> None:
        def read() -> list[Json]:
            with suppress(OSError):
                return list(SessionFile(path).new_lines())
            return []

        publish(
            self._attempt, self._reader.subagents.read_transcript(await asyncio.to_thread(read))
        )

    async def _close(self) -> None:
        try:
            await self._client.disconnect()
            # Claude Code writes them in batches, so only now are they sure to be whole.
            for path in self._transcripts:
                await self._read_transcript(path)
            if self._sent and await asyncio.to_thread(shows_lost_usage, self._debug_log):
                publish(self._attempt, self._reader.doubt_side_requests())
        finally:
            if self._sent:
                publish(self._attempt, self._reader.settle())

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


async def _session_totals(client: sdk.ClaudeSDKClient) -> Mapping[str, Json] | None:
    """Where a continued session's totals start, or None if this SDK cannot tell.

    The SDK has no method for this request. Sending `/usage` instead would add to the session's
    history, and would run a project's own command of that name.
    """
    send = getattr(getattr(client, "_query", None), "_send_control_request", None)
    if send is None:
        return None
    match await send({"subtype": "get_usage", "skip_behaviors": True}):
        case {"session": {"model_usage": dict(totals)}}:
            return totals
    return None
