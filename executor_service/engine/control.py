"""What people ask of runs: start, resume, decide, cancel, and wait for the end."""

import asyncio
import time
import uuid
from collections.abc import Sequence

from msgspec.structs import replace

from executor_service.delivery.ledger import Snapshot
from executor_service.delivery.run_writer import Change
from executor_service.engine.budgets import overridden
from executor_service.engine.dispatch import Dispatcher
from executor_service.engine.plant import Plant
from executor_service.engine.presence import Presence
from executor_service.engine.restoring import lost_events_reason
from executor_service.graph.model import Budget, Workflow
from executor_service.providers import check_available
from executor_service.store import leases, runs
from executor_service.store import run as transitions
from executor_service.store.files import Files
from executor_service.store.run import UNDER_WAY, Answer, Request, Run, Status
from executor_service.workspaces.preparing import check_request, place_without_git
from service_kit.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    ResourceExhausted,
    Unavailable,
)

_POLL_SECONDS = 0.5


class RunControl:
    def __init__(self, plant: Plant, dispatcher: Dispatcher, presence: Presence | None) -> None:
        self._plant = plant
        self._dispatcher = dispatcher
        self._presence = presence

    async def find(self, name: str) -> Run:
        return await self._plant.database.read(runs.find, name)

    async def start(
        self, files: Files, request: Request, idempotency_key: str | None
    ) -> tuple[Run, Sequence[str]]:
        workflow = await self._load(files, request)
        check_request(request.workspace, workflow)
        run_id, now = uuid.uuid4().hex, time.time()
        data_dir = self._plant.settings.data_dir
        new = Run(
            id=run_id,
            root_id=run_id,
            idempotency_key=idempotency_key,
            workflow=workflow.name,
            files_digest=files.digest,
            request=replace(request, budget=overridden(workflow.budget, request.budget_override)),
            place=place_without_git(data_dir, run_id, request.workspace, workflow),
            created_at=now,
            updated_at=now,
        )
        try:
            run = await self._dispatcher.submit(None, new, files) or await self._earlier(new)
        except ResourceExhausted:
            if (run := await self._earlier(new)) is None:
                raise
        assert run
        return run, workflow.warnings

    async def resume(
        self, name: str, budget: Budget, reload: tuple[Files, str] | None, force: bool
    ) -> tuple[Run, Sequence[str]]:
        run = await self.find(name)
        if run.parent_id:
            raise FailedPrecondition(f"run {run.id} is a sub-run; resume {run.root_id}")
        if run.status not in (Status.FAILED, Status.PAUSED) and not await self._is_orphan(run):
            raise FailedPrecondition(
                f"run {run.id} is {run.status}; only a failed or paused run can be resumed"
            )
        files, source = reload or (await self._plant.workflows.files(run.files_digest), "")
        override = overridden(run.request.budget_override, budget)
        request = replace(
            run.request,
            source_workflow=source or run.request.source_workflow,
            budget_override=override,
        )
        workflow, snapshot = await asyncio.gather(
            self._load(files, request), self._plant.ledger.snapshot(run)
        )
        new = replace(
            transitions.resumed(run, run.course.resumes + 1),
            request=replace(request, budget=overridden(workflow.budget, override)),
            files_digest=files.digest,
        )
        if force:
            new = replace(new, course=replace(new.course, accepted_missing=snapshot.missing_events))
        return await self._go_on(run, new, files, snapshot), workflow.warnings if reload else ()

    async def decide(self, name: str, decision: str, comment: str) -> Run:
        asked = await self.find(name)
        run = await self.find(asked.root_id) if asked.parent_id else asked
        gate = asked.ending.gate
        if gate is None or run.status is not Status.PAUSED:
            shown = asked if gate is None else run
            raise FailedPrecondition(f"run {shown.id} is {shown.status}, and not at a gate")
        if decision not in gate.decisions:
            raise InvalidArgument(
                f"the gate {gate.node_id} takes {', '.join(gate.decisions)}, not {decision[:80]!r}"
            )
        new = transitions.answered(run, Answer(gate, decision, comment))
        return await self._go_on(run, new, None, await self._plant.ledger.snapshot(run))

    async def cancel(self, name: str, abandon: bool) -> Run:
        plant = self._plant
        while (run := await self.find(name)).status is not Status.CANCELLED:
            name = run.id
            if run.status is Status.COMPLETED:
                raise FailedPrecondition(f"run {run.id} has completed")
            if run.status is Status.FAILED and not abandon:
                raise FailedPrecondition(
                    f"run {run.id} has failed; to give up resuming it, cancel it with --abandon"
                )
            if run.status is not Status.RUNNING or await self._is_orphan(run):
                stored = await self._dispatcher.claim(run, transitions.cancelling(run))
            else:
                stored = await plant.writer.write(Change(run, replace(run, cancel_requested=True)))
            if stored:
                if invocation := plant.active.get(run.id):
                    invocation.cancel()
                return stored
        return run

    async def settled(self, run: Run) -> Run:
        """The run once it has ended or paused, wherever it runs."""
        while run.status in UNDER_WAY or (run.status is Status.PAUSED and run.cancel_requested):
            if run.status is Status.PAUSED:
                # It paused before it noticed the cancel, and its executor may be gone.
                run = await self.cancel(run.id, abandon=False)
            else:
                run = await self.next_look(run, None)
        return run

    async def next_look(self, run: Run, seconds: float | None) -> Run:
        """The run after it has changed, or after a while."""
        plant = self._plant
        if invocation := plant.active.get(run.id):
            if run.invocation != invocation.number:
                return invocation.run
            if seconds is None:
                await asyncio.shield(invocation.done)
            else:
                await plant.await_news(run.id, seconds)
            if not invocation.done.done():
                return invocation.run
            if ended := invocation.done.result():
                return ended
        elif run.id not in plant.given_up:
            await plant.await_news(run.id, seconds or _POLL_SECONDS)
        if reason := plant.given_up.get(run.id):
            raise Unavailable(f"{reason}; once that is mended, `runtally resume {run.id}` goes on")
        return await plant.read(runs.find, run.id)

    async def _load(self, files: Files, request: Request) -> Workflow:
        workflow = await self._plant.workflows.load(files, request)
        workflow.bind_inputs(request.inputs)
        for provider in sorted(workflow.providers):
            check_available(provider)
        return workflow

    async def _earlier(self, new: Run) -> Run | None:
        """The run that the same idempotency key started."""
        if new.idempotency_key is None:
            return None
        run = await self._plant.database.read(runs.with_key, new.idempotency_key)
        if run and run.request.digest != new.request.digest:
            raise AlreadyExists(f"this idempotency key started run {run.id} with another request")
        return run

    async def _go_on(self, run: Run, new: Run, files: Files | None, snapshot: Snapshot) -> Run:
        if reason := lost_events_reason(new, snapshot):
            raise FailedPrecondition(reason)
        self._plant.given_up.pop(run.id, None)
        stored = await self._dispatcher.submit(run, new, files, snapshot)
        if stored is None:
            raise FailedPrecondition(f"someone else has just resumed or cancelled run {run.id}")
        return stored

    async def _is_orphan(self, run: Run) -> bool:
        """It is marked as running, but whoever held it is gone."""
        plant = self._plant
        if run.status is not Status.RUNNING or run.id in plant.active or not run.holder:
            return False
        if run.id in plant.given_up:
            return True
        if self._presence and self._presence.is_alive(run.holder):
            return False
        return not await plant.database.read(leases.is_live, plant.database, run.holder)
