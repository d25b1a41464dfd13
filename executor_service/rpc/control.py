"""What people ask of runs: start, resume, decide, signal, cancel, and wait for the end."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from executor_service.delivery.ledger import Ledger
from executor_service.delivery.run_writer import Change
from executor_service.engine.budgets import limit_from, overridden
from executor_service.engine.dispatch import Dispatcher
from executor_service.engine.invocation import HeldRuns
from executor_service.engine.loading import Loaded, WorkflowCache
from executor_service.graph.model import Budget
from executor_service.graph.redoing import nodes_named, with_followers
from executor_service.launchers.folders import RunFolders
from executor_service.launchers.interface import Launcher
from executor_service.lifecycle.happenings import Answered, CancelAsked, HolderLost, Resumed, Woken
from executor_service.lifecycle.holds import lost_events_reason
from executor_service.lifecycle.run import FINAL, UNDER_WAY, Request, Run, Status
from executor_service.lifecycle.table import advance, is_due
from executor_service.providers import check_available
from executor_service.rpc.new_runs import caller_key, new_run, run_labels
from executor_service.settings import ExecutorSettings
from executor_service.store import actions, retention, runs, signals
from executor_service.store.actions import Action
from executor_service.store.files import Files
from executor_service.workspaces.model import Origin
from executor_service.workspaces.preparing import (
    check_checkout,
    check_request,
    workspace_without_git,
)
from service_kit.callers import Caller
from service_kit.database import Database
from service_kit.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    ResourceExhausted,
    Unavailable,
)
from service_kit.logs import get_logger
from service_kit.masking import mask
from service_kit.run_ids import new_run_id

log = get_logger(__name__)

_POLL_SECONDS = 0.5
_WOKEN_AT_ONCE = 200
_MAX_DETAIL_CHARACTERS = 500


class ResumeOptions(Struct, frozen=True):
    """As in ResumeRunRequest. `reload` has the files, and the workflow's name among them."""

    budget: Budget
    reload: tuple[Files, str] | None
    force: bool
    fresh: bool
    from_node: str
    model: str

    @property
    def in_words(self) -> str:
        """Those that were given, such as "fresh, model=opus"."""
        limit = limit_from(self.budget).ListFields()
        values = {field.name: value for field, value in limit}
        values |= {name: text for name in ("from_node", "model") if (text := getattr(self, name))}
        flags = [name for name in ("reload", "force", "fresh") if getattr(self, name)]
        return ", ".join([*flags, *(f"{name}={value}" for name, value in values.items())])


class RunControl:
    def __init__(
        self,
        settings: ExecutorSettings,
        launcher: Launcher,
        database: Database,
        ledger: Ledger,
        workflows: WorkflowCache,
        dispatcher: Dispatcher,
        held: HeldRuns,
        is_alive: Callable[[str], Awaitable[bool]],
    ) -> None:
        """`is_alive` tells whether the executor of that name is still there."""
        self._settings = settings
        self._launcher = launcher
        self._database = database
        self._ledger = ledger
        self._workflows = workflows
        self._dispatcher = dispatcher
        self._held = held
        self._is_alive = is_alive

    async def find(self, name: str, caller: Caller) -> Run:
        if name == "last":
            return await self._database.read(
                runs.last, caller.project, caller_key(caller), caller.only_team
            )
        return await self._database.read(runs.find, name, caller.only_team)

    async def start(
        self, files: Files, request: Request, idempotency_key: str | None, caller: Caller
    ) -> tuple[Run, Sequence[str]]:
        workflow = (await self.load(files, request)).workflow
        request = replace(
            request,
            labels=run_labels(workflow.settings.labels, request.labels),
            budget=overridden(workflow.budget, request.budget_override),
        )
        run_id, asked = new_run_id(), request.workspace
        request, warnings = self._launcher.admit(run_id, request, workflow)
        if asked.directory and not self._settings.embedded:  # A server's volume may hang.
            checkout = await asyncio.to_thread(check_request, asked, workflow)
        else:
            checkout = check_request(asked, workflow)
        new = new_run(run_id, caller, workflow, files, request)
        data_dir = RunFolders.of(self._settings.data_dir, new).data_dir
        origin = Origin(caller.user, caller.project, request.source_workflow, files.digest)
        workspace = workspace_without_git(data_dir, run_id, checkout, asked, workflow, origin)
        new = replace(new, workspace=workspace, idempotency_key=idempotency_key)
        warnings += workflow.warnings
        try:
            warnings += await check_checkout(data_dir, checkout, asked, workflow, self._is_over)
            run = await self.create(new, files) or await self._earlier(new)
        except (ResourceExhausted, FailedPrecondition):
            # What stands in the way may be the run that the same request started.
            if (run := await self._earlier(new)) is None:
                raise
        assert run
        return run, warnings

    async def create(self, new: Run, files: Files) -> Run | None:
        """None if its idempotency key is taken."""
        if run := await self._dispatcher.dispatch(Change(None, new, files)):
            log.info(
                "run_started", run=run.id, workflow=run.workflow, user=run.owner, team=run.team
            )
        return run

    async def changed(
        self, run: Run, budget: Budget, reload: tuple[Files, str] | None
    ) -> tuple[Request, Loaded]:
        """The run's request and workflow, with other limits or files."""
        files, source = reload or (run.files_digest, "")
        override = overridden(run.request.budget_override, budget)
        source = source or run.request.source_workflow
        request = replace(run.request, source_workflow=source, budget_override=override)
        loaded = await self.load(files, request)
        return replace(request, budget=overridden(loaded.workflow.budget, override)), loaded

    async def resume(
        self, run: Run, asked: ResumeOptions, caller: Caller
    ) -> tuple[Run, Sequence[str]]:
        is_orphan = await self._is_orphan(run)
        # A refusal comes before any other error.
        advance(run, Resumed(run.request, run.files_digest, None, is_orphan), time.time())
        request, (workflow, files) = await self.changed(run, asked.budget, asked.reload)
        if asked.from_node:
            again = with_followers(workflow.graph, nodes_named(workflow.graph, asked.from_node))
            redone = {name: request.redone.get(name, 0) + 1 for name in sorted(again)}
            request = replace(request, redone=request.redone | redone)
            if asked.model:
                models = request.node_models | dict.fromkeys(redone, asked.model)
                await self.load(files, request := replace(request, node_models=models))
        elif asked.model:
            raise InvalidArgument("a resume takes another model only with a node to start from")
        missing = await self._missing_events(run, accepted=asked.force)
        accepted = missing if asked.force else None
        resumed = Resumed(request, files.digest, accepted, is_orphan, asked.fresh)
        run = await self._go_on(run, resumed, files, _action(caller, "resume", run, asked.in_words))
        return run, workflow.warnings if asked.reload else ()

    async def decide(
        self, asked: Run, gate_id: str, decision: str, comment: str, caller: Caller
    ) -> Run:
        run = await self._database.read(runs.find, asked.root_id) if asked.parent_id else asked
        if asked.ending.gate is None:
            raise FailedPrecondition(f"run {asked.id} is {asked.status}, and not at a gate")
        if asked.parent_id and asked.ending.gate != run.ending.gate:
            gate_id = gate_id or asked.ending.gate.id
        answered = Answered(gate_id, decision, comment, caller.user, self._settings.has_one_caller)
        advance(run, answered, time.time())  # A refusal comes before any other error.
        await self._missing_events(run, accepted=False)
        node = (run.ending.gate or asked.ending.gate).node_id
        action = _action(caller, "answer", run, f"{node}: {decision}")
        run = await self._go_on(run, answered, None, action)
        who = {"user": caller.user, "team": caller.team}
        log.info("gate_answered", run=run.id, node=node, decision=decision, **who)
        return run

    async def signal(self, run: Run, event: str, payload: str, caller: Caller) -> Run:
        top = await self._database.read(runs.find, run.root_id)
        if top.status in FINAL:
            raise FailedPrecondition(f"run {top.id} is {top.status}, and waits for nothing")

        def deliver(connection: Connection) -> None:
            signals.deliver(connection, top.id, event, payload, time.time())
            actions.add(connection, _action(caller, "signal", top, event))

        await self._database.write(deliver)
        top = await self._database.read(runs.find, top.id)
        # Without a server, a command that waits for the run has the first right to wake it.
        woken = await self.wake(top) if self._settings.shares_runs else []
        return woken[0] if woken else top

    async def wake(self, only: Run | None, only_team: str | None = None) -> list[Run]:
        """Go on with the runs whose time or event has come. Returns those that this call woke."""
        now = time.time()
        found = [only] if only else await self._database.read(runs.due, now, _WOKEN_AT_ONCE)
        found = [run for run in found if only_team in (None, run.team)]
        waking = [self._dispatcher.apply(run, Woken()) for run in found if is_due(run, now)]
        return [run for run in await asyncio.gather(*waking) if run]

    async def cancel(self, run: Run, abandon: bool, caller: Caller | None) -> Run:
        """Without a `caller` it finishes a cancel that is on record already."""
        while run.status is not Status.CANCELLED:
            lost = [HolderLost()] if await self._is_orphan(run) else []
            action = (
                _action(caller, "cancel", run, "abandon" if abandon else "") if caller else None
            )
            if stored := await self._dispatcher.apply(
                run, *lost, CancelAsked(abandon), action=action
            ):
                return stored
            run = await self._database.read(runs.find, run.id)
        return run

    async def settled(self, run: Run) -> Run:
        """The run once it has ended or paused, wherever it runs."""
        while run.status in UNDER_WAY or (run.status is Status.PAUSED and run.cancel_requested):
            if run.status is Status.PAUSED:
                # It paused before it noticed the cancel, and its executor may be gone.
                run = await self.cancel(run, abandon=False, caller=None)
            else:
                run = await self.next_look(run, None)
        return run

    async def next_look(self, run: Run, seconds: float | None) -> Run:
        """The run after it has changed, or after a while."""
        held = self._held
        if invocation := held.by_id.get(run.id):
            if run.invocation != invocation.number:
                return invocation.run
            if seconds is None:
                await asyncio.shield(invocation.done)
            else:
                await held.await_news(run.id, seconds)
            if not invocation.done.done():
                return invocation.run
            if ended := invocation.done.result():
                return ended
        elif run.id not in held.given_up:
            await held.await_news(run.id, seconds or _POLL_SECONDS)
            if invocation := held.by_id.get(run.id):
                return invocation.run
        if reason := held.given_up.get(run.id):
            raise Unavailable(f"{reason}; once that is mended, {run.command('resume')} goes on")
        with suppress(Unavailable):  # The next look tries again.
            run = await self._database.read(runs.find, run.id)
        return run

    async def load(self, files: Files | str, request: Request) -> Loaded:
        loaded = await self._workflows.load(files, request)
        loaded.workflow.bind_inputs(request.inputs)
        for provider in sorted(loaded.workflow.providers):
            check_available(provider)
        return loaded

    async def _earlier(self, new: Run) -> Run | None:
        """The run that the same idempotency key started."""
        if new.idempotency_key is None:
            return None
        run = await self._database.read(runs.with_key, new.idempotency_key)
        if run and run.request.digest != new.request.digest:
            raise AlreadyExists(f"this idempotency key started run {run.id} with another request")
        return run

    async def _missing_events(self, run: Run, accepted: bool) -> int:
        missing = await self._ledger.missing_events(run)
        if not accepted and (reason := lost_events_reason(run, missing)):
            raise FailedPrecondition(reason)
        return missing

    async def _go_on(
        self, run: Run, happening: Resumed | Answered, files: Files | None, action: Action
    ) -> Run:
        self._held.given_up.pop(run.id, None)
        stored = await self._dispatcher.apply(run, happening, files=files, action=action)
        if stored is None:
            raise FailedPrecondition(
                f"someone else has just resumed, answered or cancelled run {run.id}"
            )
        return stored

    async def _is_over(self, run_id: str) -> bool:
        return await self._database.read(retention.is_over, run_id)

    async def _is_orphan(self, run: Run) -> bool:
        """It is marked as running, but whoever held it is gone."""
        if not run.holder or self._dispatcher.has_in_hand(run.id):
            return False
        return run.id in self._held.given_up or not await self._is_alive(run.holder)


def _action(caller: Caller, kind: str, run: Run, detail: str) -> Action:
    detail = mask(detail)[:_MAX_DETAIL_CHARACTERS].replace("\0", "")
    return Action(time.time(), kind, caller.user, caller.team, run.id, detail)
