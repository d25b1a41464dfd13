"""The `codex` provider: a thread of Codex's app server for each call."""

import asyncio
import json
import shutil
import sys
import tempfile
from contextlib import aclosing, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Failed, Stopped
from executor_service.providers import failures
from executor_service.providers.agent_process import ProcessEnded, Refused
from executor_service.providers.codex.connection import CodexProcess
from executor_service.providers.codex.errors import request_failure
from executor_service.providers.codex.history import CodexBookmark, Thread, earlier_work
from executor_service.providers.codex.reader import CodexReader
from executor_service.providers.codex.settings import thread_settings
from executor_service.providers.codex.winding_down import Brake
from executor_service.providers.codex.workspace import MountPoints, git_directories, project_marker
from executor_service.providers.earlier_work import WOUND_DOWN, EarlierWork, never_began
from executor_service.providers.idle_processes import file_versions
from executor_service.providers.news import Session, Short, publish
from executor_service.providers.programs import mark_for, program_environment, supervise
from executor_service.providers.registry import get_provider
from executor_service.providers.request import Json, Reply, Request
from executor_service.providers.schemas import fit_schema
from executor_service.providers.sellers import seller_of
from executor_service.providers.session_files import SessionFile
from executor_service.providers.session_keeping import SessionKeeper

_ROLLOUT_POLL_SECONDS = 0.05
_LONGEST_SANDBOX_ERROR = 400
# What it may read only when it starts: in its home, and in `.codex` and `.agents` folders.
_SETTINGS_FILES = ("auth.json", "config.toml", "hooks.json", "skills/*/SKILL.md")


def find_login() -> str | None:
    request = Request("", Path())

    async def start_and_ask() -> str | None:
        codex = CodexProcess({}, Path(), None)
        try:
            await codex.open(request.directory, program_environment(request))
            return await _own_login(codex)
        finally:
            await codex.close()

    return asyncio.run(start_and_ask()) or _key_variable(request)


async def ask(request: Request, attempt: Attempt) -> Reply | Failed | Stopped:
    git = await asyncio.to_thread(git_directories, request.directory)
    request = replace(request, writable_directories=(*git, *request.writable_directories))
    keeper = SessionKeeper("codex", request, attempt)
    async with aclosing(MountPoints()) as mount_points, keeper.keeping():
        codex = await _process_for(request, attempt, keeper.home)
        conversation = _Conversation(request, attempt, keeper, codex, mount_points)
        outcome = await supervise(conversation, codex, request, attempt)
    return conversation.earlier.followed_by(outcome)


async def _process_for(request: Request, attempt: Attempt, home: Path) -> CodexProcess:
    """An idle one, if a new one would be started in the same way. Otherwise it is not started."""
    above = [request.directory, *request.directory.parents, home.parent]
    folders = [home, *(folder / name for folder in above for name in (".codex", ".agents"))]
    files = await asyncio.to_thread(file_versions, folders, _SETTINGS_FILES)
    started_with = (request.directory, program_environment(request), files)

    def make() -> CodexProcess:
        # Codex lets commands write to $TMPDIR, so the process gets one of its own.
        folder = Path(tempfile.mkdtemp(prefix="runtally-"))
        return CodexProcess(mark_for(request, attempt), folder, started_with)

    if request.idle_processes is None:
        return make()
    return await request.idle_processes.take_or_make(
        CodexProcess, lambda idle: idle.started_with == started_with, make
    )


class _Conversation:
    def __init__(
        self,
        request: Request,
        attempt: Attempt,
        keeper: SessionKeeper,
        codex: CodexProcess,
        mount_points: MountPoints,
    ) -> None:
        self._request = request
        self._attempt = attempt
        self._keeper = keeper
        self._codex = codex
        self._mount_points = mount_points
        self._is_new = not codex.is_running
        self.earlier = EarlierWork()
        # Only an executor that can hand its runs over winds down. None once it has been used.
        self._brake = codex.brake if request.shared_sessions_dir else None
        self._has_stop_hook = False
        self._reader: CodexReader | None = None
        self._files: dict[str, SessionFile] = {}
        self._interrupted = False

    @property
    def outcome(self) -> Reply | Failed | Stopped | None:
        return self._reader.outcome if self._reader else None

    async def talk(self) -> Reply | Failed | Stopped:
        codex = self._codex
        try:
            if self._is_new and not await self._start():
                return failures.no_login("codex")
            user = await codex.send("config/read", cwd=str(self._request.directory))
            opened = await self._open_thread(user)
            if self._request.goes_on and (ended := await self._look_back(opened["thread"])):
                return ended
            await self._mount_points.keep_in(_mounted(opened["sandbox"], self._request.directory))
            if failure := await self._try_sandbox(opened["sandbox"]):
                return failure
            return await self._take_turn(opened, _base_url(user["config"], opened))
        except ProcessEnded:
            return failures.crashed("codex", codex.exit_code, "\n".join(codex.stderr))
        except (Refused, OSError) as error:
            return request_failure(str(error))
        finally:
            if not codex.is_reusable:
                await codex.close()

    async def interrupt(self) -> None:
        self._interrupted = True

    async def _start(self) -> bool:
        """Returns whether it has a login. It does not look for a key in the environment itself."""
        request, codex = self._request, self._codex
        env = {**program_environment(request), "TMPDIR": str(codex.folder), **request.env}
        settings = [*self._brake.program_settings] if self._brake else []
        await codex.open(request.directory, env, settings)
        if await _own_login(codex):
            return True
        if not (variable := _key_variable(request)):
            return False
        await codex.close()
        # Kept in memory, so that the key is not saved as the user's login.
        settings.append('cli_auth_credentials_store="ephemeral"')
        if base_url := request.variable("OPENAI_BASE_URL"):
            settings.append(f"openai_base_url={json.dumps(base_url)}")
        await codex.open(request.directory, env, settings)
        await codex.send("account/login/start", type="apiKey", apiKey=request.variable(variable))
        return True

    async def _open_thread(self, user_config: Json) -> Json:
        request = self._request
        settings = thread_settings(request, user_config)
        marker = await asyncio.to_thread(project_marker, request.directory)
        if marker and user_config["config"].get("project_root_markers") in (None, [".git"]):
            settings["config"]["project_root_markers"] = [marker]
        if self._brake:
            listed = await self._codex.send("hooks/list", cwds=[str(request.directory)])
            hooks = [hook for entry in listed["data"] for hook in entry["hooks"]]
            self._has_stop_hook = any(hook["eventName"] == "stop" for hook in hooks)
            if trust := self._brake.trust_in(hooks):
                settings["config"]["hooks.state"] = trust
            else:
                self._brake = None
        if not request.session_id:
            return await self._codex.send("thread/start", **settings)
        method = "thread/fork" if request.fork_session else "thread/resume"
        return await self._codex.send(
            method, threadId=request.session_id, excludeTurns=True, **settings
        )

    async def _look_back(self, thread: Json) -> Reply | Failed | None:
        """How the call ends, if there is nothing to go on with."""
        earlier = await asyncio.to_thread(earlier_work, thread["path"], thread["id"])
        if earlier is None:
            return never_began("codex", thread["id"])
        self.earlier = earlier
        is_answered = earlier.is_answered and self._request.takes_earlier_answer
        return earlier.answer(thread["id"]) if is_answered else None

    async def _try_sandbox(self, policy: Json) -> Failed | None:
        """If the sandbox cannot start, every command fails and Codex still reports success."""
        if policy["type"] not in ("readOnly", "workspaceWrite"):
            return None
        if policy == self._codex.tried_sandbox:
            return None
        command = ["/bin/sh", "-c", ":"]
        ran = await self._codex.send("command/exec", command=command, sandboxPolicy=policy)
        if ran["exitCode"] == 0:
            self._codex.tried_sandbox = policy
            return None
        detail = (
            f"its sandbox cannot start here ({ran['stderr'][:_LONGEST_SANDBOX_ERROR].strip()}). "
            "Allow user namespaces or, in a container that confines commands already, "
            'set sandbox_mode = "danger-full-access" in Codex\'s config.toml'
        )
        return failures.failed("codex", FailureKind.REJECTED, detail)

    async def _take_turn(self, opened: Json, base_url: str) -> Reply | Failed | Stopped:
        thread_id = opened["thread"]["id"]
        publish(self._attempt, [Session(thread_id)])
        tier = opened.get("serviceTier") or ""
        reader = self._reader = CodexReader(thread_id, opened["model"], tier, base_url)
        self._files[thread_id] = SessionFile(opened["thread"]["path"], from_end=True)
        prompt, schema = fit_schema(self._request.prompt, self._request.output_schema)
        effort = await self._effort(opened["model"])
        self._bookmark = CodexBookmark(
            thread_id, opened["model"], tier, seller_of(base_url=base_url), ()
        )
        if self._attempt.is_winding_down:
            return WOUND_DOWN
        if self._interrupted:
            return Failed("stopped")
        self._attempt.mark_sent()
        try:
            await self._codex.send(
                "turn/start",
                threadId=thread_id,
                input=[{"type": "text", "text": prompt}],
                outputSchema=schema,
                effort=effort,
            )
            while reader.outcome is None and (reader.may_have_answered or not self._interrupted):
                await self._follow(reader)
                if self._brake and self._attempt.is_winding_down:
                    await self._pull(self._brake, reader)
            while self._codex.has_messages:
                await self._follow(reader)
            with suppress(ProcessEnded, Refused, OSError):
                self._codex.is_reusable = await self._leave_thread(reader)
        except Exception as error:
            if not isinstance(error, Refused):
                publish(self._attempt, [Short("Codex ended in mid-call")])
            raise
        finally:
            # Ending the process stops subagents and commands, and completes its files.
            self._read_files(reader)
            try:
                if not self._codex.is_reusable:
                    await self._codex.close()
            finally:
                self._read_files(reader)
                publish(self._attempt, reader.settle())
        if self._codex.lost_a_request:
            self._codex.is_reusable = False
            publish(self._attempt, [Short("a request got no answer")])
        rollout = reader.rollouts[thread_id]
        if reader.outcome is WOUND_DOWN or rollout.ended_in_a_tool:
            self._attempt.mark_between_responses()
        # Our message keeps Codex from running its Stop hooks on an answer.
        if reader.outcome is WOUND_DOWN and rollout.ended_with_answer and not self._has_stop_hook:
            reader.outcome = reader.reply()
        return reader.outcome or Failed("stopped")

    async def _leave_thread(self, reader: CodexReader) -> bool:
        """Whether the process can stay, with the next call faring as it would in a new one."""
        codex = self._codex
        if not (self._request.idle_processes and isinstance(reader.outcome, Reply)):
            return False
        if self._interrupted or reader.brake_word or len(reader.rollouts) > 1:
            return False
        if not await codex.close_thread(reader.thread_id) or await codex.other_processes():
            return False
        await asyncio.to_thread(_empty, codex.folder)
        return True

    async def _pull(self, brake: Brake, reader: CodexReader) -> None:
        """Subagents are left to finish first, since their work would be lost."""
        if reader.running_turns.keys() == {reader.thread_id}:
            self._brake, reader.brake_word = None, brake.word
            with suppress(Refused):  # The turn has just ended.
                await self._codex.send(
                    "turn/steer",
                    threadId=reader.thread_id,
                    expectedTurnId=reader.running_turns[reader.thread_id],
                    input=[{"type": "text", "text": brake.word}],
                )

    async def _follow(self, reader: CodexReader) -> None:
        """Take the next notification, if one comes soon, and whatever the files have gained."""
        try:
            async with asyncio.timeout(_ROLLOUT_POLL_SECONDS):
                message = await self._codex.next_message()
        except TimeoutError:
            pass
        else:
            publish(self._attempt, reader.read(message["method"], message.get("params") or {}))
        for thread_id in reader.rollouts.keys() - self._files.keys():
            # If it cannot be read yet we ask again. Never read, it makes a lower bound.
            with suppress(Refused):
                thread = (await self._codex.send("thread/read", threadId=thread_id))["thread"]
                if thread.get("path"):
                    self._files[thread_id] = SessionFile(thread["path"])
        self._read_files(reader)
        await self._mark_threads(reader)

    async def _mark_threads(self, reader: CodexReader) -> None:
        threads = tuple(
            Thread(name, _within_home(file.path), reader.rollouts[name].turns_priced_by_file)
            for name, file in self._files.items()
        )
        await self._keeper.mark(msgspec.structs.replace(self._bookmark, threads=threads))

    def _read_files(self, reader: CodexReader) -> None:
        for thread_id, file in self._files.items():
            for line in file.new_lines():
                publish(self._attempt, reader.rollouts[thread_id].read(line))

    async def _effort(self, model: str) -> str | None:
        if not self._request.options.effort:
            return None
        models = (await self._codex.send("model/list", includeHidden=True))["data"]
        offered = [
            option["reasoningEffort"]
            for entry in models
            if entry["model"] == model
            for option in entry["supportedReasoningEfforts"]
        ]
        return self._request.effort_among(offered)


async def _own_login(codex: CodexProcess) -> str | None:
    state = await codex.send("account/read")
    if state.get("account"):
        return f"Codex's login ({state['account']['type']})"
    return None if state["requiresOpenaiAuth"] else "the model provider in Codex's config"


def _empty(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir(mode=0o700)


def _mounted(policy: Json, directory: Path) -> set[Path]:
    """The folders in which the sandbox mounts something."""
    if policy["type"] != "workspaceWrite" or sys.platform != "linux":
        return set()
    return {directory, *map(Path, policy["writableRoots"])}


def _base_url(config: Json, opened: Json) -> str:
    """Where the thread's requests go. Empty for a provider that is built into Codex."""
    provider = (config.get("model_providers") or {}).get(opened["modelProvider"]) or {}
    return str(provider.get("base_url") or config.get("openai_base_url") or "")


def _within_home(rollout: Path) -> str:
    """A rollout file lies in sessions/YEAR/MONTH/DAY."""
    return str(Path(*rollout.parts[-5:]))


def _key_variable(request: Request) -> str | None:
    return next(filter(request.variable, get_provider("codex").key_variables), None)
