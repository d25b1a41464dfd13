"""One call to a model, as `prompt`, `command`, `loop` and `on_reject` make it."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from decimal import Decimal

import msgspec
from msgspec.structs import replace

from executor_service import providers
from executor_service.expressions.templates import Template
from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Attempt, Retry, Step, Work
from executor_service.graph.outcomes import Completed, Failed, Stopped
from executor_service.nodes.agent_options import agent_options
from executor_service.nodes.keys import retry_policy
from executor_service.nodes.kind import Need, Site
from executor_service.nodes.model_keys import ModelKeys, ResumeKeys, SingleCallKeys
from executor_service.nodes.schemas import check_schema
from executor_service.nodes.sessions import latest_session
from executor_service.providers.earlier_work import message_to_go_on
from executor_service.providers.idle_processes import idle_processes_of
from service_kit.errors import InvalidArgument

MODEL_RETRY = Retry(extra_attempts=2, waits_out_outages=True)

Tried = Completed | Failed | Stopped


def model_needs(keys: ModelKeys, command: str | None = None) -> Iterator[Need]:
    if command:
        yield Need("command", command)
    if keys.mcp_file:
        yield Need("file", keys.mcp_file.path)


class ModelCall:
    def __init__(self, keys: ModelKeys, prompt: Template, site: Site) -> None:
        self.choice = site.choose_model(keys.provider, keys.model)
        self._keys = keys
        self._prompt = prompt
        if keys.output_format is not None:
            check_schema(keys.output_format)
        scope = site.scope.with_inputs(prompt.scope.inputs)
        self._options = agent_options(keys, self.choice, scope, site)

    async def make(self, step: Step, attempt: Attempt, session_id: str = "") -> Tried:
        """`session_id` is the conversation of this run that the call follows on from."""
        outcome = await self.make_in(step, attempt, session_id)
        if not _lacks_its_session(outcome, attempt):
            return outcome
        if step.run.may_lose_context:
            _tell(attempt, "starting without the earlier conversation, whose session is gone")
            return await self.make_in(step, attempt, "")
        return Failed(
            f"the conversation that it follows on from is gone (session {session_id}); "
            "restore the agent's files, or go on without it with `resume --fresh`",
            FailureKind.SESSION_LOST,
        )

    async def make_in(self, step: Step, attempt: Attempt, session_id: str) -> Tried:
        run = step.run
        request = providers.Request(
            prompt=self._prompt.render(step),
            directory=run.directory,
            model=self.choice.model,
            writable_directories=(run.artifacts_dir, run.state_dir),
            env={
                **run.settings.env,
                "ARTIFACTS_DIR": str(run.artifacts_dir),
                "STATE_DIR": str(run.state_dir),
                "WORKFLOW_ID": run.run_id,
                "BASE_BRANCH": run.base_branch,
            },
            output_schema=self._keys.output_format,
            session_id=session_id,
            fork_session=bool(session_id),
            shared_sessions_dir=run.shared_sessions_dir,
            options=self._options(step),
            idle_processes=idle_processes_of(run),
        )
        if continuation := attempt.continues:
            request = replace(
                request,
                prompt=message_to_go_on(continuation),
                session_id=continuation.session_id,
                fork_session=False,
                goes_on=True,
                takes_earlier_answer=not continuation.failed,
            )
        elif session_id and run.moved_folders:
            request = replace(
                request, prompt=f"{_about_moves(run.moved_folders)}\n\n{request.prompt}"
            )
        if system_prompt := request.options.system_prompt:
            attempt.log(f"[system prompt]\n{system_prompt}\n")
        attempt.log(f"[prompt]\n{request.prompt}\n[reply]\n")
        return await providers.call(self.choice.provider, request, attempt)

    def _asks(self, step: Step) -> str:
        """Limits, tools and the model are left out: a call can go on with others."""
        keys, system_prompt = self._keys, self._options(step).system_prompt
        context = keys.context if isinstance(keys, SingleCallKeys) else None
        asked = (self._prompt.render(step), system_prompt, keys.output_format, context)
        return msgspec.json.encode((self.choice.provider, *asked)).decode()

    def work(self, run: Callable[[Step, Attempt], Awaitable[Tried]], retry: Retry) -> Work:
        keys = self._keys
        return Work(
            run,
            retry=retry,
            timeout_ms=keys.timeout,
            idle_timeout_ms=keys.idle_timeout,
            provider=self.choice.provider,
            model=self.choice.model,
            max_cost_usd=None if keys.maxBudgetUsd is None else Decimal(str(keys.maxBudgetUsd)),
            asks=self._asks if providers.get_provider(self.choice.provider).has_sessions else None,
        )


def _lacks_its_session(outcome: Tried, attempt: Attempt) -> bool:
    """The session to follow on from is gone. If a call's own is gone, the engine starts anew."""
    is_lost = isinstance(outcome, Failed) and outcome.kind is FailureKind.SESSION_LOST
    return is_lost and not attempt.continues


def _about_moves(folders: Mapping[str, str]) -> str:
    """A fork's conversation names the original's files, which the agent must leave alone."""
    moves = "; ".join(f"use {new}, never {old}" for old, new in folders.items())
    return f"This conversation now goes on in a copy of its folders: {moves}."


def _tell(attempt: Attempt, text: str) -> None:
    attempt.log(f"[{text}]\n")
    attempt.progress(text)


def single_call(keys: SingleCallKeys, prompt: Template, site: Site) -> Work:
    call = ModelCall(keys, prompt, site)
    provider = call.choice.provider
    has_sessions = providers.get_provider(provider).has_sessions
    fresh = keys.context == "fresh" or not has_sessions
    lineage = None if fresh or (site.starts_block and keys.context != "shared") else site.lineage
    source = ""
    if isinstance(keys.context, ResumeKeys):
        if not has_sessions:
            raise InvalidArgument(f"provider {provider} has no sessions for `context.resume`")
        source = site.session_source(keys.context.resume, provider)
    persists = call.choice.persist_session if keys.persist_session is None else keys.persist_session
    if keys.persist_session and not has_sessions:
        site.warn(f"`persist_session` is ignored, since provider {provider} has no sessions")
    kept_as = f"{site.ledger_id}:{provider}" if persists and not fresh else ""

    async def follow_on(step: Step, attempt: Attempt) -> Tried:
        if source:
            earlier = step.outcomes.get(source)
            if not (isinstance(earlier, Completed) and earlier.session_id):
                return Failed(f"`context.resume` names {source}, which left no session")
            return await call.make(step, attempt, earlier.session_id)
        if kept_as and (kept := await step.run.load_session(kept_as)):
            outcome = await call.make_in(step, attempt, kept)
            # Agents delete old sessions, and no later run could get past one that is gone.
            if not _lacks_its_session(outcome, attempt):
                return outcome
            _tell(attempt, "starting without the session of earlier runs, which is gone")
        latest = latest_session(lineage, step.outcomes, step.variables)
        return await call.make(
            step, attempt, latest.id if latest and latest.provider == provider else ""
        )

    async def run(step: Step, attempt: Attempt) -> Tried:
        outcome = await follow_on(step, attempt)
        if kept_as and isinstance(outcome, Completed) and outcome.session_id:
            await step.run.keep_session(kept_as, outcome.session_id)
        return outcome

    return call.work(run, retry_policy(keys.retry, MODEL_RETRY))
