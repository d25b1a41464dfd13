"""The person who sees one job through: starts it, resumes it, edits it and answers its gates."""

import asyncio
import json

from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.errors import DeadlineExceeded, FailedPrecondition, NotFound, Unavailable
from tests.simulation.jobs import comment_on
from tests.simulation.rules import ENDS

FINAL = (api.RUN_STATUS_COMPLETED, api.RUN_STATUS_CANCELLED)
_TIMED = ("wait", "quota")
_UNDER_WAY = (api.RUN_STATUS_PENDING, api.RUN_STATUS_RUNNING)
# After so many of a person's actions, their run meets no more small faults.
_ACTIONS_WITH_FAULTS = 6
_MAX_ACTIONS = 40
_PATIENCE_SECONDS = 40


class Person:
    def __init__(self, world, deployment, job, books):
        self._world = world
        self._deployment = deployment
        self._job = job
        self._books = books
        self._questions = []
        self._refused_as_lost = False
        # What they do from a second terminal.
        self._asides = []

    async def see_it_through(self):
        world, job = self._world, self._job
        if not job.run_id:
            await self._start()
        for action in range(_MAX_ACTIONS):
            run = await self._wait_for_a_stop()
            if run is None or run.status in FINAL:
                break
            if action == _ACTIONS_WITH_FAULTS:
                world.chances.clear()
            await asyncio.sleep(world.random.uniform(0, 0.05))
            self._maybe_cancel()
            if run.HasField("gate") and not self._refused_as_lost:
                await self._answer(run.gate)
            elif (event := _awaited_event(run)) and not self._is_impatient():
                await self._signal(event)
            else:
                await self._resume()
        else:
            world.found(ENDS, f"job {job.name} still needs a person: {run.error}")
        await asyncio.gather(*self._asides)

    async def _start(self):
        job = self._job
        job.note_changed_inputs()
        request = api.StartRunRequest(
            source=self._files(),
            inputs={"job": job.name, "item": "-", "given": "-"},
            idempotency_key=job.name,
            wait=self._waits(),
        )
        if self._world.strikes("tight budget"):
            job.has_budget = True
            request.budget.max_tokens = self._world.random.randint(500, 3000)
        while not job.run_id:
            if response := await self._send("StartRun", request):
                job.run_id = response.run.run_id

    async def _wait_for_a_stop(self):
        deadline, run = self._world.now + _PATIENCE_SECONDS, None
        while self._world.now < deadline:
            if response := await self._send("GetRun", api.GetRunRequest(run_id=self._job.run_id)):
                run = response.run
                sleeps = run.pause.reason in _TIMED and (run.pause.due or not _awaited_event(run))
                if run.status not in _UNDER_WAY and (not sleeps or self._is_impatient()):
                    return run
                if sleeps and run.pause.due and self._deployment.embedded:
                    await self._send("WakeRuns", api.WakeRunsRequest())
                else:
                    await asyncio.sleep(0.3)
        status = api.RunStatus.Name(run.status) if run else "out of reach"
        return self._world.found(ENDS, f"job {self._job.name} stays {status}")

    def _is_impatient(self):
        return self._world.strikes("resume at a pause")

    async def _signal(self, event):
        job = self._job
        wait = job.with_checkout(event)
        job.decisions[wait] = "approve"
        job.note_changed_inputs()
        payload = json.dumps(comment_on(wait))
        request = api.SignalRunRequest(run_id=job.run_id, event=event, payload=payload)
        if self._world.strikes("second answer"):
            self._aside(0.01, "SignalRun", request)
        await self._send("SignalRun", request)

    async def _resume(self):
        world, job = self._world, self._job
        request = api.ResumeRunRequest(run_id=job.run_id, wait=self._waits())
        if world.strikes("fresh resume"):
            request.fresh = job.began_afresh = True
        if job.has_budget:
            request.budget.max_tokens = job.tokens + world.random.choice((2000, 10**6))
        if self._refused_as_lost:
            request.force = job.forced = True
            self._refused_as_lost = False
        if world.strikes("edit"):
            name = world.random.choice(list(job.workflow.by_name))
            job.editions.append({**job.editions[-1], name: len(job.editions)})
            world.note(f"job {job.name} has {name} edited")
            job.note_changed_inputs()
        edition = len(job.editions) - 1
        if edition > job.edition:
            request.reload.CopyFrom(self._files())
        job.resumes += 1
        if world.strikes("second resume"):
            job.stray_resumes += 1
            self._aside(0.01, "ResumeRun", request)
        if not await self._send("ResumeRun", request):
            job.stray_resumes += 1
        elif not job.stray_resumes:
            job.edition = edition

    async def _answer(self, gate):
        world, job = self._world, self._job
        question = job.with_checkout(gate.message)
        request = api.DecideApprovalRequest(
            run_id=world.random.choice((job.run_id, gate.run_id)),
            decision="approve",
            comment=comment_on(question),
            gate_id=gate.gate_id,
            wait=self._waits(),
        )
        self._questions.append(question)
        if self._questions == [question] and not self._deployment.embedded:
            # A program from before questions had ids.
            request.gate_id = world.random.choice((gate.gate_id, ""))
        if question not in job.decisions and world.strikes("rejection"):
            request.decision, job.rejected = "reject", True
            self._give_up_on_sub_runs_around(gate)
        job.decisions[question] = request.decision
        job.note_changed_inputs()
        if world.strikes("resume at a pause"):
            # The answer comes after someone has resumed the run, which may change the question.
            await self._resume()
            await self._wait_for_a_stop()
        if world.strikes("second answer"):
            self._aside(world.random.choice((0.01, 0.6)), "DecideApproval", request)
        await self._send("DecideApproval", request)

    def _give_up_on_sub_runs_around(self, gate):
        """A rejection cancels its sub-run, and a resume starts a new one."""
        asking = self._job.workflow.by_name[gate.message.partition("|")[0]]
        for node in self._job.workflow.by_name.values():
            if node.kind == "sub_run" and asking in node.with_body():
                self._job.replaceable |= {each.name for each in node.with_body()}

    def _maybe_cancel(self):
        job = self._job
        if self._world.strikes("cancel"):
            job.cancelled = True
            request = api.CancelRunRequest(run_id=job.run_id, abandon=True, wait=self._waits())
            self._aside(0.3, "CancelRun", request)

    def _aside(self, within_seconds, method, request):
        async def send():
            await asyncio.sleep(self._world.random.uniform(0, within_seconds))
            await self._send(method, request)

        self._asides.append(asyncio.create_task(send()))

    async def _send(self, method, request):
        """None if it was refused, or got no answer."""
        world, job = self._world, self._job
        asked = self._books.moment(job)
        if method != "GetRun":
            world.note(f"job {job.name}: {method} {getattr(request, 'comment', '')}")
        try:
            response = await self._deployment.ask_executor(method, request)
        except (Unavailable, DeadlineExceeded, FailedPrecondition) as error:
            world.note(f"job {job.name}: {method} fails: {error}")
            self._refused_as_lost |= "--force" in str(error)
            if not isinstance(error, FailedPrecondition):
                await asyncio.sleep(world.random.uniform(0, 0.3))
            return None
        except NotFound:
            # A restored database may not have the sub-run that asked.
            if method != "DecideApproval" or not world.faults["executor database restored"]:
                raise
            return None
        if method != "WakeRuns":
            self._books.check_response(job, response, asked)
        return response

    def _files(self):
        files = self._job.workflow.files(self._job.editions[-1])
        return api.WorkflowFiles(workflow="main", files=files)

    def _waits(self):
        """A command that did not wait would interrupt its own run."""
        return self._deployment.embedded or self._world.random.random() < 0.8


def _awaited_event(run):
    return run.error.partition("waits for the event ")[2] if run.pause.reason == "wait" else ""
