"""Compares what runtally says with what really happened."""

import asyncio
from collections import Counter

from runtally_api.accounting.v1 import accounting_pb2, spend_pb2, usage_pb2
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.errors import NotFound, Unavailable
from tests.simulation.deployments import LEASE_SECONDS
from tests.simulation.people import FINAL
from tests.simulation.rules import (
    BUG,
    EARLY,
    ENDS,
    LOST,
    REPAID,
    RESTARTED,
    SHORT,
    STALE,
    TWICE,
    UNASKED,
)

# How long `spend` may take to catch up, or to notice that a backup was restored.
_SPEND_SECONDS = 8
# How long a process may hold a result or a report before it has stored it.
_UNSTORED_SECONDS = 1.0


class Books:
    def __init__(self, world, deployment, jobs, faults):
        # How many totals were compared, by whether they claimed to be complete.
        self.totals_seen = Counter()
        self._world = world
        self._deployment = deployment
        self._jobs = jobs
        self._faults = faults

    def moment(self, job):
        """What each Work has spent by now."""
        return [(work, work.tokens) for work in job.works]

    def check_response(self, job, response, asked):
        """`asked` is the moment at which the request was sent."""
        world, run = self._world, response.run
        status = api.RunStatus.Name(run.status)
        world.note(f"job {job.name} is {status} in invocation {run.invocation} {run.error[:150]!r}")
        if isinstance(response, api.GetRunResponse) and response.HasField("usage"):
            self._check_total(f"job {job.name}'s usage", response.usage, job.tokens, asked)
        if run.status in (api.RUN_STATUS_PENDING, api.RUN_STATUS_RUNNING):
            return
        if self._restored("executor"):
            # The row that was restored holds the totals of its own time.
            asked = [(w, tokens) for w, tokens in asked if not self._was_forgotten(w)]
        self._check_total(f"job {job.name}'s metadata", run.metadata.usage, job.tokens, asked)
        if run.status == api.RUN_STATUS_COMPLETED:
            job.check_completed()
        if run.status == api.RUN_STATUS_CANCELLED and not (job.cancelled or job.rejected):
            world.found(STALE, f"nobody cancelled job {job.name}: {run.error}")
        if "internal error" in run.error:
            world.found(BUG, run.error)

    async def check_at_the_end(self):
        """No fault is left, and every run has ended."""
        await self._check_runs()
        for job in self._jobs:
            await self._check_job(job)
        await self._check_spend()

    def _check_total(self, subject, total, spent, asked, counted=()):
        self.totals_seen["complete" if total.complete else "marked"] += 1
        if total.input_tokens > spent:
            self._world.found(TWICE, f"{subject} is {total.input_tokens}, of {spent} spent")
        if total.complete and total.input_tokens < (least := self._knowable(asked, counted)):
            self._world.found(SHORT, f"{subject} is {total.input_tokens} of {least}, and complete")

    def _knowable(self, moment, counted):
        """After a restore, what reached neither database cannot be known."""
        return sum(t for work, t in moment if work.name in counted or not self._was_forgotten(work))

    async def _check_runs(self):
        request = api.ListRunsRequest(include_sub_runs=True)
        runs = (await self._ask(self._deployment.ask_executor, "ListRuns", request)).runs
        if sum(not run.parent_run_id for run in runs) != len(self._jobs):
            self._world.found(REPAID, "one idempotency key started two runs")
        for run in runs:
            if run.status not in (*FINAL, api.RUN_STATUS_FAILED):
                status = api.RunStatus.Name(run.status)
                self._world.found(ENDS, f"{run.workflow} {run.run_id} is left {status}")
            if run.invocation > 30 + sum(self._world.faults.values()):
                self._world.found(ENDS, f"{run.workflow} took {run.invocation} invocations")

    async def _check_job(self, job):
        world, ask = self._world, self._deployment.ask_accounting
        try:
            request = accounting_pb2.ListCallsRequest(run_id=job.run_id)
            calls = (await self._ask(ask, "ListCalls", request)).calls
        except NotFound:
            calls = []
        by_work = {name: call for call in calls for name in call.usage_by_model}
        for before, work in job.restarted:
            call = by_work.get(before.name)
            if (call and self._had_session_in_time(call)) or not self._may_be_lost(before):
                world.found(RESTARTED, f"{work.name} did not go on from {before.name}: {work.task}")
        for before, work in job.too_soon:
            if not self._may_be_lost(before):
                world.found(EARLY, f"{work.name} came before the reset that {before.name} gave")
        for before, work in job.repeated:
            call = by_work.get(before.name)
            was_stored = call and call.state == usage_pb2.CALL_STATE_COMPLETED
            repeated = f"{work.name} repeated {before.name}: {work.task}"
            repeated += " (always_run)" * work.node.always_run
            if before.ended is None:
                if not self._was_forgotten(before):
                    world.found(UNASKED, repeated)
            elif was_stored or not self._may_be_lost(before):
                world.found(REPAID, repeated)
        for work in job.works:
            if work.is_running:
                world.found(ENDS, f"{work.name} is still running after its run has ended")
            call = by_work.get(work.name)
            counted = call.usage.input_tokens if call else 0
            is_in_doubt = self._restored() and work.began < self._faults.restore.restored
            if counted < work.tokens and not (self._may_be_lost(work) or is_in_doubt):
                world.found(LOST, f"{work.name} is counted with {counted} of {work.tokens}")
        request, asked = api.GetRunRequest(run_id=job.run_id), self.moment(job)
        response = await self._ask(self._deployment.ask_executor, "GetRun", request)
        self._check_total(f"job {job.name}'s usage", response.usage, job.tokens, asked, by_work)
        undisturbed = not (self._faults.upsets or self._restored() or job.cancelled or job.rejected)
        was_stopped = job.has_budget or any(work.node.times_out for work in job.works)
        if undisturbed and not was_stopped and not response.run.metadata.usage.complete:
            world.found(LOST, f"job {job.name}'s total is marked, though nothing was stopped")

    async def _check_spend(self):
        world = self._world
        asked = [each for job in self._jobs for each in self.moment(job)]
        spent = {work.name: tokens for work, tokens in asked}
        deadline = world.now + _SPEND_SECONDS
        while True:
            request = spend_pb2.GetSpendRequest(by="model")
            spend = await self._ask(self._deployment.ask_accounting, "GetSpend", request)
            counted = {row.key: row.usage.input_tokens for row in spend.rows}
            is_short = spend.total.input_tokens < self._knowable(asked, counted)
            if not (is_short and spend.total.complete) or world.now > deadline:
                break
            await asyncio.sleep(1)
        self._check_total("spend", spend.total, sum(spent.values()), asked, counted)
        for name, tokens in counted.items():
            if tokens > spent.get(name, 0):
                world.found(TWICE, f"spend has {tokens} for {name!r}, of {spent.get(name, 0)}")

    async def _ask(self, ask, method, request):
        """A server may still be restarting."""
        while True:
            try:
                return await ask(method, request)
            except Unavailable:
                await asyncio.sleep(0.1)

    def _restored(self, database=""):
        restore = self._faults.restore
        return (
            restore and restore.restored <= self._world.now and database in ("", restore.database)
        )

    def _had_session_in_time(self, call):
        """A session that is first stored after a takeover comes too late for the new holder."""
        stored = self._world.stored_before_fence.get((call.run_id, call.invocation))
        if stored is None or not call.session_id:
            return bool(call.session_id)
        events = accounting_pb2.RecordEventsRequest.FromString(stored).events
        payloads = (getattr(event, event.WhichOneof("payload")) for event in events)
        fields = ("session_id", "continues_session")
        return any(
            getattr(each, name, "") == call.session_id for each in payloads for name in fields
        )

    def _was_forgotten(self, work):
        """It began between a backup of the executor's database and its restore."""
        restore = self._faults.restore
        return (
            self._restored("executor") and restore.backed_up - 0.5 < work.began < restore.restored
        )

    def _may_be_lost(self, work):
        """Its process was upset before it could be sure to have stored what the work gave."""
        last = (self._world.now if work.ended is None else work.ended) + _UNSTORED_SECONDS
        return self._was_forgotten(work) or any(
            began < last and work.began < ended + LEASE_SECONDS
            for began, ended in self._faults.upsets
        )
