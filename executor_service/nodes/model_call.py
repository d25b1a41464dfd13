"""One call to a model, as `prompt`, `command`, `loop` and `on_reject` make it."""

from collections.abc import Awaitable, Callable, Iterator
from decimal import Decimal

from executor_service import providers
from executor_service.expressions.templates import Template
from executor_service.graph.contexts import Attempt, Step
from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Retry, Work
from executor_service.graph.outcomes import Completed, Failed
from executor_service.nodes.agent_options import agent_options
from executor_service.nodes.keys import retry_policy
from executor_service.nodes.kind import Need, Site
from executor_service.nodes.model_keys import ModelKeys, ResumeKeys, SingleCallKeys
from executor_service.nodes.schemas import check_schema
from executor_service.nodes.sessions import latest_session
from service_kit.errors import InvalidArgument

MODEL_RETRY = Retry(extra_attempts=2, waits_out_outages=True)


def model_needs(keys: ModelKeys, command: str | None = None) -> Iterator[Need]:
    if command:
        yield Need("command", command)
    if keys.mcp:
        yield Need("file", keys.mcp)


class ModelCall:
    def __init__(self, keys: ModelKeys, prompt: Template, site: Site) -> None:
        self.choice = site.choose_model(keys.provider, keys.model)
        self._keys = keys
        self._prompt = prompt
        if keys.output_format is not None:
            check_schema(keys.output_format)
        scope = site.scope.with_inputs(prompt.scope.inputs)
        self._options = agent_options(keys, self.choice, scope, site)

    async def make(self, step: Step, attempt: Attempt, session_id: str = "") -> Completed | Failed:
        """Agents delete old sessions, and no resume could get past one that is gone."""
        outcome = await self.make_in(step, attempt, session_id)
        if isinstance(outcome, Failed) and outcome.kind is FailureKind.SESSION_LOST:
            attempt.log(f"Session {session_id} is gone, so a new one starts.\n")
            return await self.make_in(step, attempt, "")
        return outcome

    async def make_in(self, step: Step, attempt: Attempt, session_id: str) -> Completed | Failed:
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
            # A try that fails or is stopped then leaves nothing in the history of the next.
            fork_session=bool(session_id),
            options=self._options(step),
        )
        return await providers.call(self.choice.provider, request, attempt)

    def work(
        self, run: Callable[[Step, Attempt], Awaitable[Completed | Failed]], retry: Retry
    ) -> Work:
        keys = self._keys
        return Work(
            run,
            retry=retry,
            timeout_ms=keys.timeout,
            idle_timeout_ms=keys.idle_timeout,
            provider=self.choice.provider,
            model=self.choice.model,
            max_cost_usd=None if keys.maxBudgetUsd is None else Decimal(str(keys.maxBudgetUsd)),
        )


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

    async def run(step: Step, attempt: Attempt) -> Completed | Failed:
        if source:
            earlier = step.outcomes.get(source)
            if not (isinstance(earlier, Completed) and earlier.session_id):
                return Failed(f"`context.resume` names {source}, which left no session")
            session_id = earlier.session_id
        else:
            session_id = await step.run.load_session(kept_as) if kept_as else ""
        latest = None if session_id else latest_session(lineage, step.outcomes, step.variables)
        if latest and latest.provider == provider:
            session_id = latest.id
        outcome = await (call.make_in if source else call.make)(step, attempt, session_id)
        if kept_as and isinstance(outcome, Completed) and outcome.session_id:
            await step.run.keep_session(kept_as, outcome.session_id)
        return outcome

    return call.work(run, retry_policy(keys.retry, MODEL_RETRY))
