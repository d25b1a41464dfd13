"""The client for asyncio programs. The blocking one and the command line are built on it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self
from warnings import warn

from runtally.client.callers import caller_headers
from runtally.client.connections import Patience, Services, open_services, service_addresses
from runtally.client.lists import first_items, list_actions, page_size
from runtally.client.places import choose_place
from runtally.client.projects import StrPath, project_root, read_workflow
from runtally.client.values import Dollars, budget_limit, is_active, message_of, status_number
from runtally.client.waiting import Claim, Waiter, goes_on_by_itself
from runtally.reports.gather import each_page, whole_run_id
from runtally_api.accounting.v1 import accounting_pb2, actions_pb2
from runtally_api.executor.v1 import executor_pb2 as pb
from service_kit.environment import variable
from service_kit.errors import (
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unavailable,
)
from service_kit.home import home_dir

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub
    from runtally_api.accounting.v1.spend_pb2 import GetSpendResponse
    from runtally_api.executor.v1.executor_pb2_grpc import ExecutorServiceAsyncStub

_AFTER_EVERY_EVENT = (2**31 - 1, 0)


class AsyncClient:
    """Use it with `async with`. Every method raises RuntallyError for what goes wrong.

    With an address, given here or in RUNTALLY_EXECUTOR or RUNTALLY_ACCOUNTING, it talks to running
    services. Otherwise it runs both in this process, and leaving the block pauses unfinished runs.
    """

    def __init__(
        self,
        executor: str | None = None,
        accounting: str | None = None,
        *,
        token: str = "",
        user: str = "",
        home: StrPath | None = None,
        database_url: str | None = None,
        on_warning: Callable[[str], None] = warn,
    ) -> None:
        self.home = Path(home).absolute() if home else home_dir()
        self.database_url = database_url or variable("RUNTALLY_DB")
        self._open = partial(
            open_services, service_addresses(executor, accounting), token, self.home, database_url
        )
        self.user = user
        self._on_warning = on_warning
        self._exit = AsyncExitStack()
        self._services: Services | None = None

    async def __aenter__(self) -> Self:
        self._services = await self._exit.enter_async_context(self._open())
        self._services.caller.user = self.user
        return self

    async def __aexit__(self, *_: object) -> None:
        self._services = None
        await self._exit.aclose()

    @property
    def services(self) -> Services:
        if self._services is None:
            raise FailedPrecondition("the client is not open; use it in a `with` block")
        return self._services

    @property
    def executor(self) -> ExecutorServiceAsyncStub:
        """The gRPC stub. Its errors are gRPC's, except inside `rpc_errors()`."""
        return self.services.executor

    @property
    def accounting(self) -> AccountingServiceAsyncStub:
        return self.services.accounting

    @property
    def embedded(self) -> bool:
        return self.services.drain is not None

    async def start(
        self,
        workflow: StrPath | pb.WorkflowFiles,
        message: str = "",
        *,
        inputs: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        max_cost_usd: Dollars | None = None,
        max_tokens: int | None = None,
        project: StrPath = ".",
        workspace: pb.Workspace | None = None,
        empty: bool = False,
        provider: str = "",
        model: str = "",
        max_parallel: int = 0,
        idempotency_key: str = "",
        wait: bool = False,
    ) -> pb.Run:
        """Start a workflow, given by its name in `project`, by its path or as files.

        An embedded run works in `project` (in a worktree, if that is in a git repository) and a
        remote one in an empty directory, unless `workspace` or `empty` says otherwise. From here
        on, "last" means this caller's newest run of `project`.
        """
        if not isinstance(workflow, pb.WorkflowFiles):
            workflow = await asyncio.to_thread(read_workflow, workflow, project)
        request = message_of(
            pb.StartRunRequest,
            source=workflow,
            message=message,
            inputs=inputs,
            labels=labels,
            budget=budget_limit(max_cost_usd, max_tokens),
            workspace=workspace,
            provider=provider,
            model=model,
            max_parallel=max_parallel,
            idempotency_key=idempotency_key,
            wait=wait,
        )
        if not self.embedded:
            # With a key, the request can be sent again if its answer is lost.
            request.idempotency_key = idempotency_key or os.urandom(16).hex()
        root = project_root(project)
        for warning in await choose_place(request, root, empty=empty, embedded=self.embedded):
            self._on_warning(warning)
        headers = self.services.caller.headers = caller_headers(root, self.user)
        starting = partial(self.executor.StartRun, request, metadata=headers)
        response = await Patience(self.services).retry(starting)
        return await self._settle(response.run, wait, response.warnings)

    async def resume(
        self,
        run_id: str,
        *,
        max_cost_usd: Dollars | None = None,
        max_tokens: int | None = None,
        reload: pb.WorkflowFiles | None = None,
        force: bool = False,
        fresh: bool = False,
        from_node: str = "",
        model: str = "",
        wait: bool = False,
    ) -> pb.Run:
        """Continue a failed or paused run. `reload` takes edited files from `read_workflow`.

        With `fresh`, unfinished agent calls start again instead of continuing their sessions.
        `from_node` runs that node and all that follow it again, with `model` if one is given.
        """
        request = message_of(
            pb.ResumeRunRequest,
            run_id=run_id,
            budget=budget_limit(max_cost_usd, max_tokens),
            reload=reload,
            force=force,
            fresh=fresh,
            from_node=from_node,
            model=model,
            # A broken ResumeRun cannot be sent again, but a broken watch can.
            wait=wait and self.embedded,
        )
        with self.services.asking():
            response = await self.executor.ResumeRun(request)
        return await self._settle(response.run, wait, response.warnings)

    async def fork(
        self,
        run_id: str,
        from_node: str,
        *,
        model: str = "",
        max_cost_usd: Dollars | None = None,
        max_tokens: int | None = None,
        reload: pb.WorkflowFiles | None = None,
        wait: bool = False,
    ) -> pb.Run:
        """Start a new run at `from_node`, with this run's results and files as of that node."""
        request = message_of(
            pb.ForkRunRequest,
            run_id=run_id,
            from_node=from_node,
            model=model,
            budget=budget_limit(max_cost_usd, max_tokens),
            reload=reload,
        )
        with self.services.asking():
            response = await self.executor.ForkRun(request)
        return await self._settle(response.run, wait, response.warnings)

    async def decide(
        self,
        run_id: str,
        decision: str,
        comment: str = "",
        *,
        gate_id: str = "",
        wait: bool = False,
    ) -> pb.Run:
        """Answer the gate that a run is paused at, and return the top-level run.

        With `gate_id`, from `run.gate`, the answer is refused if the run now asks something else.
        """
        request = message_of(
            pb.DecideApprovalRequest,
            run_id=run_id,
            decision=decision,
            comment=comment,
            gate_id=gate_id,
            wait=wait and self.embedded,
        )
        with self.services.asking():
            response = await self.executor.DecideApproval(request)
        return await self._settle(response.run, wait)

    async def signal(
        self, run_id: str, event: str, payload: str = "", *, wait: bool = False
    ) -> pb.Run:
        """Send an event, with a payload in JSON, and return the top-level run as it goes on.

        An embedded run goes on in a process that already waits for it, or else in this one.
        """
        request = message_of(pb.SignalRunRequest, run_id=run_id, event=event, payload=payload)
        with self.services.asking():
            run = (await self.executor.SignalRun(request)).run
        if run.pause.due:
            run = await Waiter(self, run.run_id, Claim.PASSER_BY).wait_out(run)
        return await self._settle(run, wait)

    async def wake(self, run_id: str = "") -> Sequence[pb.Run]:
        """Go on with this run if it is due, or with up to 200 that are. Returns those it woke."""
        request = message_of(pb.WakeRunsRequest, run_id=run_id)
        with self.services.asking():
            return (await self.executor.WakeRuns(request)).runs

    async def cancel(self, run_id: str, *, abandon: bool = False, wait: bool = False) -> pb.Run:
        """Stop a run for good. With `abandon`, a failed run is cancelled too."""
        request = message_of(pb.CancelRunRequest, run_id=run_id, abandon=abandon, wait=wait)
        with self.services.asking():
            return (await self.executor.CancelRun(request)).run

    async def wait(self, run_id: str, *, through_waits: bool = False) -> pb.Run:
        """Return the run once it has ended or paused.

        With `through_waits`, stay through each pause that needs no person, and wake the run.
        """
        if not through_waits:
            updates = self.watch(run_id, after=_AFTER_EVERY_EVENT)
            return [update.run async for update in updates if update.HasField("run")][-1]
        run = (await self.get(run_id, run_only=True)).run
        with Waiter(self, run.run_id, Claim.STARTER) as waiter:
            while goes_on_by_itself(run := await self.wait(run.run_id)):
                await waiter.wait_out(run)
        return run

    async def watch(
        self, run_id: str, *, after: tuple[int, int] = (0, 0)
    ) -> AsyncGenerator[pb.WatchRunResponse, None]:
        """Follow a run until it ends or pauses, from the event after (invocation, sequence).

        If the executor is lost, the watch goes on where it was, on whichever replica answers.
        """
        patience = Patience(self.services)
        while True:
            call = self.executor.WatchRun(
                message_of(
                    pb.WatchRunRequest,
                    run_id=run_id,
                    after_invocation=after[0],
                    after_sequence=after[1],
                )
            )
            active = True
            try:
                await self.services.connect()
                with self.services.asking():
                    async for update in call:
                        patience.renew()
                        if update.HasField("run"):
                            # "last" may mean another run by the time we reconnect.
                            run_id, active = update.run.run_id, is_active(update.run)
                        for event in update.events:
                            if event.run_id == run_id:
                                after = (event.invocation, event.sequence)
                        yield update
                if not active:
                    return
                raise Unavailable(f"the executor stopped reporting on run {run_id}")
            except Unavailable as error:
                await patience.wait_or_raise(error)
                yield pb.WatchRunResponse(waiting_for="the executor to answer again")
            finally:
                call.cancel()

    async def get(self, run_id: str, *, run_only: bool = False) -> pb.GetRunResponse:
        """A run, its graph and its usage so far. `run_only` is quicker, and gives just the run."""
        request = message_of(pb.GetRunRequest, run_id=run_id, run_only=run_only)
        with self.services.asking():
            return await self.executor.GetRun(request)

    async def usage(self, run_id: str) -> accounting_pb2.GetRunUsageResponse:
        """A run's totals now."""
        found = await self._find(run_id)
        request = accounting_pb2.GetRunUsageRequest(
            run_id=found.run.run_id, expected=found.expected
        )
        with self.services.asking():
            return await self.accounting.GetRunUsage(request)

    async def spend(
        self,
        *by: str,
        where: Mapping[str, str] | None = None,
        since: str = "",
        until: str = "",
        time_zone: str = "",
        include_sub_runs: bool = False,
    ) -> GetSpendResponse:
        """Add up usage by any keys, as `runtally spend` does."""
        from runtally.reports.spend import gather_spend, spend_request

        filters = (where or {}).items()
        request = spend_request(by, filters, since, until, time_zone, include_sub_runs)
        with self.services.asking():
            return await gather_spend(self.accounting, request)

    async def output(self, run_id: str, node_id: str = "") -> str:
        """The output of a completed node. By default, the result of the run."""
        run = (await self._find(run_id)).run
        if not (node_id := node_id or run.result_node_id):
            raise InvalidArgument(f"run {run.run_id} has no result; name one of its nodes")
        request = message_of(accounting_pb2.ReadOutputRequest, run_id=run.run_id, node_id=node_id)
        with self.services.asking():
            return "".join([part.text async for part in self.accounting.ReadOutput(request)])

    async def diff(self, run_id: str, node_id: str = "") -> str:
        """What a run, or one of its nodes, changed in its checkout, as a git patch."""
        request = message_of(pb.ReadChangesRequest, run_id=run_id, node_id=node_id)
        with self.services.asking():
            parts = [part.patch async for part in self.executor.ReadChanges(request)]
        return b"".join(parts).decode(errors="replace")

    async def actions(
        self, run_id: str = "", *, user: str = "", limit: int = 100
    ) -> Sequence[actions_pb2.Action]:
        """Who did what, newest first, from each service that the token may ask."""
        whole_id = run_id and (await self._find(run_id)).run.run_id
        return await list_actions(self.services, whole_id, user, limit)

    async def list(
        self,
        *,
        status: str = "",
        workflow: str = "",
        parent_run_id: str = "",
        include_sub_runs: bool = False,
        labels: Mapping[str, str] | None = None,
        waiting: bool = False,
        due: bool = False,
        limit: int = 100,
    ) -> list[pb.Run]:
        """Up to `limit` runs, newest first. Those that are `waiting` need a person."""
        request = message_of(
            pb.ListRunsRequest,
            status=status_number(status or "unspecified"),
            workflow=workflow,
            parent_run_id=parent_run_id,
            include_sub_runs=include_sub_runs,
            labels=labels,
            waiting=waiting,
            due=due,
            page_size=page_size(limit),
        )
        with self.services.asking():
            pages = each_page(self.executor.ListRuns, request)
            return await first_items((page.runs async for page in pages), limit)

    async def _find(self, run_id: str) -> pb.GetRunResponse:
        """Of a run that only accounting knows, this has just the whole id."""
        with suppress(NotFound, PermissionDenied):
            if self.services.has_executor:
                return await self.get(run_id)
        with self.services.asking():
            whole_id = await whole_run_id(None, self.accounting, run_id)
        return pb.GetRunResponse(run=pb.Run(run_id=whole_id))

    async def _settle(self, run: pb.Run, wait: bool, warnings: Sequence[str] = ()) -> pb.Run:
        """Pass on the executor's warnings, and wait for the run if asked to."""
        for warning in warnings:
            self._on_warning(warning)
        return await self.wait(run.run_id) if wait and is_active(run) else run
