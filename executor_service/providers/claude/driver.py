"""The `claude` provider: Claude Code, in a new process or one that a call has left idle."""

import asyncio
import time
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Failed, Stopped
from executor_service.providers import failures
from executor_service.providers.agent_process import ProcessEnded, Refused
from executor_service.providers.claude import checks
from executor_service.providers.claude.connection import ClaudeProcess
from executor_service.providers.claude.debug_log import shows_lost_usage
from executor_service.providers.claude.ending import start_failure
from executor_service.providers.claude.history import (
    ClaudeBookmark,
    earlier_work,
    end_of_call,
    first_prompt_id,
)
from executor_service.providers.claude.options import DEBUG_LOG, launch_for
from executor_service.providers.claude.plugins import plugin_settings
from executor_service.providers.claude.reader import STRUCTURED_OUTPUT, ClaudeReader
from executor_service.providers.claude.transcripts import Transcripts
from executor_service.providers.earlier_work import WOUND_DOWN, EarlierWork, never_began
from executor_service.providers.idle_processes import file_versions
from executor_service.providers.news import notice, publish
from executor_service.providers.programs import mark_for, program_environment, supervise
from executor_service.providers.request import AgentOptions, Json, Reply, Request
from executor_service.providers.session_keeping import SessionKeeper
from service_kit.session_ids import next_in_session, whole_session

# A budget stops a call just as a response's tools begin. One that is cut off costs a response.
_QUICK_TOOL_SECONDS = 0.25
# What it reads when it starts: in its home, the workspace and above, and their `.claude` folders.
_SETTINGS_FILES = (
    *("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", "settings.json", "settings.local.json"),
    *(f"{name}/**/*.md" for name in ("agents", "commands", "output-styles", "rules")),
    *("skills/*/SKILL.md", "plugins/installed_plugins.json"),
)
_INSTRUCTION_FILES = _SETTINGS_FILES[:3]


def find_login() -> str | None:
    async def start_and_ask(folder: Path) -> str | None:
        request = Request("", folder, options=AgentOptions(setting_sources=("user",)))
        claude = ClaudeProcess({}, folder, None)
        try:
            await claude.open(launch_for(request, folder, {}, []))
            return checks.login(claude)
        finally:
            await claude.close()

    with TemporaryDirectory(prefix="runtally-") as folder:
        return asyncio.run(start_and_ask(Path(folder)))


async def ask(request: Request, attempt: Attempt) -> Reply | Failed | Stopped:
    keeper = SessionKeeper("claude", request, attempt)
    async with keeper.keeping():
        earlier: EarlierWork | None = EarlierWork()
        if request.goes_on:
            session = (keeper.home, request.session_id, request.output_schema is not None)
            earlier = await asyncio.to_thread(earlier_work, *session)
        if earlier is None:
            return never_began("claude", request.session_id)
        claude = await _process_for(request, attempt, keeper.home)
        conversation = _Conversation(request, attempt, keeper, claude, earlier)
        return earlier.followed_by(await supervise(conversation, claude, request, attempt))


async def _process_for(request: Request, attempt: Attempt, home: Path) -> ClaudeProcess:
    """An idle one, if a new one would be started in the same way. Otherwise it is not started."""
    started_with = await asyncio.to_thread(_started_with, request, home)

    def fits(idle: ClaudeProcess) -> bool:
        has_session = (
            idle.session_id == request.session_id if request.session_id else idle.can_clear
        )
        return has_session and idle.started_with == started_with

    def make() -> ClaudeProcess:
        folder = attempt.scratch_dir.with_suffix(".program")
        return ClaudeProcess(mark_for(request, attempt), folder, started_with)

    if request.idle_processes is None:
        return make()
    if request.session_id and not request.fork_session:
        # One of them may be in that session, and would not know what this call adds.
        await request.idle_processes.end_all()
    return await request.idle_processes.take_or_make(ClaudeProcess, fits, make)


def _started_with(request: Request, home: Path) -> object:
    above = [request.directory, *request.directory.parents]
    return (
        replace(
            request,
            prompt="",
            session_id="",
            fork_session=False,
            goes_on=False,
            takes_earlier_answer=False,
        ),
        program_environment(request),
        file_versions(above, _INSTRUCTION_FILES),
        file_versions([home, *(folder / ".claude" for folder in above)], _SETTINGS_FILES),
    )


class _Conversation:
    def __init__(
        self,
        request: Request,
        attempt: Attempt,
        keeper: SessionKeeper,
        claude: ClaudeProcess,
        earlier: EarlierWork,
    ) -> None:
        self._request = request
        self._attempt = attempt
        self._keeper = keeper
        self._claude = claude
        self._earlier = earlier
        self._reader = ClaudeReader()
        self._transcripts = Transcripts(
            self._reader.subagents, lambda news: publish(attempt, self._reader.as_sold(news))
        )
        self.outcome: Reply | Failed | Stopped | None = None
        self._prompt_id = ""
        self._mcp_processes: set[int] = set()
        self._sent = False
        self._is_stopping = self._interrupted = self._interrupt_sent = self._held_back = False

    async def talk(self) -> Reply | Failed | Stopped:
        claude = self._claude
        claude.on_hook = self._on_hook
        claude.on_complaint = lambda line: publish(self._attempt, [notice(line)])
        try:
            self.outcome = await self._prepare() or await self._take_turn()
            claude.is_reusable = await self._has_left_nothing_behind()
            return self.outcome
        except (ProcessEnded, Refused, OSError) as error:
            return self.outcome or self._failure(error)
        finally:
            await self._finish()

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
            reader.session_id, self._prompt_id, reader.seller, reader.region, reader.model
        )

    @property
    def _was_held_back(self) -> bool:
        return self._held_back and self._reader.ended_by_hook

    async def _prepare(self) -> Reply | Failed | Stopped | None:
        """How the call ends, if nothing is to be sent."""
        request, claude, reader = self._request, self._claude, self._reader
        if failure := await self._enter_session():
            return failure
        is_new_call = reader.session_id != request.session_id
        self._prompt_id = first_prompt_id(reader.session_id) if is_new_call else str(uuid.uuid4())
        if await self._is_answered():
            return self._earlier.answer(reader.session_id)
        if failure := await checks.reason_not_to_send(claude, request.options):
            return failure
        reader.seller = checks.seller(claude, request)
        if reader.seller == "google":
            reader.region = request.variable("CLOUD_ML_REGION")
        if request.options.mcp and request.idle_processes:
            self._mcp_processes = await claude.other_processes()
        await self._keeper.mark(self._bookmark)
        if self._attempt.is_winding_down:
            return WOUND_DOWN
        return Failed("stopped") if self._interrupted else None

    async def _enter_session(self) -> Failed | None:
        request, claude, reader = self._request, self._claude, self._reader
        if not claude.session_id:
            return await self._start()
        if request.session_id:
            # What it has spent since its last call, if anything, counts in this one.
            reader.session_id = next_in_session(claude.session_id)
            reader.starting_totals = claude.totals
        else:
            reader.session_id = await claude.clear()
            reader.starting_totals = await checks.session_totals(claude)
        return None

    async def _start(self) -> Failed | None:
        request, claude, reader = self._request, self._claude, self._reader
        base, flags = request.session_id, []
        if base:
            # Otherwise it may run a tool that a hook had deferred before it knows of our hooks.
            flags += [f"--resume={whole_session(base)}", "--await-initialize"]
        if base and request.fork_session:
            end = await asyncio.to_thread(end_of_call, self._keeper.home, base)
            if end is None:
                return never_began("claude", base)
            flags += ["--fork-session", *([f"--resume-session-at={end}"] if end else [])]
        reader.session_id = base
        if request.fork_session or not base:
            reader.session_id = str(uuid.uuid4())
            flags.append(f"--session-id={reader.session_id}")
        if isinstance(settings := await plugin_settings(request, claude.mark), Failed):
            return settings
        await claude.open(
            await asyncio.to_thread(launch_for, request, claude.folder, settings, flags)
        )
        if base:
            reader.starting_totals = await checks.session_totals(claude)
        return None

    async def _is_answered(self) -> bool:
        """An answer that a Stop hook may not have seen is not taken."""
        return (
            self._request.takes_earlier_answer
            and self._earlier.is_answered
            and not self._request.options.hooks.get("Stop")
            and not await checks.has_hooks(self._claude, "Stop")
        )

    async def _on_hook(self, event: Json) -> Json:
        """Stops the call before its next request. A subagent is left to finish its work."""
        if event.get("agent_id"):
            await self._transcripts.on_hook(event)
            return {}
        answers = any(call["tool_name"] == STRUCTURED_OUTPUT for call in event["tool_calls"])
        stops = self._is_stopping or self._attempt.is_winding_down
        if not stops or answers:
            return {}
        self._held_back = True
        return {"continue": False, "stopReason": WOUND_DOWN.detail}

    async def _interrupt_unless_answered(self) -> None:
        if self._sent and not (self._interrupt_sent or self._reader.may_have_answered):
            self._interrupt_sent = True
            self._reader.interrupt()
            await self._claude.control("interrupt")

    async def _take_turn(self) -> Reply | Failed | Stopped:
        reader = self._reader
        self._attempt.mark_sent()
        self._sent = True
        following = asyncio.create_task(self._transcripts.follow())
        try:
            async for message in self._claude.run(
                self._prompt_id, self._request.prompt, lambda: bool(reader.subagents.unfinished)
            ):
                publish(self._attempt, reader.read(message, time.time()))
                await self._keeper.mark(self._bookmark)
                if self._interrupted:
                    if message["type"] == "result":
                        break
                    await self._interrupt_unless_answered()
                if reader.hopeless:
                    await self._claude.control("interrupt")
                    break
        except Exception:
            publish(self._attempt, reader.lose_program())
            raise
        finally:
            following.cancel()
        return WOUND_DOWN if self._was_held_back else reader.reply()

    async def _has_left_nothing_behind(self) -> bool:
        """Whether the process can stay, with the next call faring as it would in a new one."""
        request, claude, reader = self._request, self._claude, self._reader
        if not (request.idle_processes and self._sent and isinstance(self.outcome, Reply)):
            return False
        if self._is_stopping or not reader.was_plain:
            return False
        ending = (self._keeper.home, reader.last_uuid, request.output_schema is not None)
        is_written, has_session_hooks, others = await asyncio.gather(
            asyncio.to_thread(self._bookmark.has_ended_where_it_began, *ending),
            checks.has_hooks(claude, "SessionStart", "SessionEnd"),
            claude.other_processes(),
        )
        claude.session_id, claude.totals = reader.session_id, reader.totals
        return is_written and not has_session_hooks and others <= self._mcp_processes

    def _failure(self, error: Exception) -> Failed:
        claude = self._claude
        if not isinstance(error, ProcessEnded):
            return failures.refused("claude", None, " ".join([str(error), *claude.stderr]))
        if claude.last_error:
            return start_failure(claude.last_error)
        return failures.crashed("claude", claude.exit_code, "\n".join(claude.stderr))

    async def _finish(self) -> None:
        claude = self._claude
        try:
            if not claude.is_reusable:
                # It writes its files in batches, so only after this are they sure to be whole.
                await claude.close()
        finally:
            claude.on_hook = claude.on_complaint = None
            if self._sent:
                await self._settle()

    async def _settle(self) -> None:
        lost_usage = True
        try:
            await self._transcripts.read()
            request_ids = await asyncio.to_thread(self._bookmark.request_ids, self._keeper.home)
            publish(self._attempt, self._reader.name_requests(request_ids))
            lost_usage = await asyncio.to_thread(shows_lost_usage, self._claude.folder / DEBUG_LOG)
        finally:
            # The next call would find the same lines in the log.
            self._claude.is_reusable &= not lost_usage
            doubts = self._reader.doubt_side_requests() if lost_usage else []
            publish(self._attempt, doubts + self._reader.settle())
        # The transcript would show a turn that began after the result, as for a background task.
        if (self._was_held_back or self._reader.ended_in_plain_tools) and await asyncio.to_thread(
            self._bookmark.ends_between_responses, self._keeper.home
        ):
            self._attempt.mark_between_responses()
