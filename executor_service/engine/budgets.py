"""Holds calls back, and stops them, on accounting's word. The executor adds nothing up itself."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial

from executor_service.delivery.ledger import Ledger
from executor_service.delivery.patience import Outage
from executor_service.engine.attempts import LiveAttempt
from executor_service.engine.invocation import Invocation
from executor_service.engine.run_store import RunStore
from executor_service.graph.model import Budget, Work
from executor_service.graph.outcomes import Stopped, StopReason
from runtally_api.accounting.v1 import budgets_pb2 as api
from service_kit.errors import InvalidArgument, RuntallyError

_LABEL_SETS_REMEMBERED = 10_000
_ASK_AGAIN_SECONDS = 0.1
# How long "no standing budget applies" is believed for nodes that are not model calls.
_UNLIMITED_SECONDS = 1.0
# How long calls in flight go on when their new usage cannot be checked.
BLIND_SECONDS = 30.0


def budget_from(limit: api.Limit) -> Budget:
    cost = None
    if limit.HasField("max_cost_usd"):
        with suppress(ArithmeticError):
            cost = Decimal(limit.max_cost_usd)
        if cost is None or not cost.is_finite() or not 0 <= cost <= 10**9:
            raise InvalidArgument(
                f"max_cost_usd is {limit.max_cost_usd[:40]!r}; give dollars, such as 0.50"
            )
    if limit.max_tokens < 0:
        raise InvalidArgument(f"max_tokens is {limit.max_tokens}; it cannot be negative")
    return Budget(cost, limit.max_tokens if limit.HasField("max_tokens") else None)


def limit_from(budget: Budget) -> api.Limit:
    cost = None if budget.max_cost_usd is None else str(budget.max_cost_usd)
    return api.Limit(max_cost_usd=cost, max_tokens=budget.max_tokens)


def overridden(budget: Budget, override: Budget) -> Budget:
    return Budget(
        budget.max_cost_usd if override.max_cost_usd is None else override.max_cost_usd,
        budget.max_tokens if override.max_tokens is None else override.max_tokens,
    )


class BudgetChecks:
    """Asks accounting, and remembers the labels that no standing budget covers."""

    def __init__(self, ledger: Ledger, outage: Outage) -> None:
        self.outage = outage
        self._ledger = ledger
        self._unlimited: dict[frozenset[tuple[str, str]], None] = {}

    async def ask(self, request: api.CheckBudgetRequest) -> api.CheckBudgetResponse:
        return await self.outage.retry_until_available(partial(self._ask_once, request))

    def were_unlimited(self, labels: Mapping[str, str]) -> bool:
        return frozenset(labels.items()) in self._unlimited

    async def ask_briefly(self, request: api.CheckBudgetRequest) -> api.CheckBudgetResponse | None:
        """None if accounting is down."""
        with suppress(TimeoutError, RuntallyError):
            async with asyncio.timeout(0 if self.outage.reason else _UNLIMITED_SECONDS):
                return await self._ask_once(request)
        return None

    async def _ask_once(self, request: api.CheckBudgetRequest) -> api.CheckBudgetResponse:
        answer = await self._ledger.check_budget(request)
        if not request.budgets:
            labels = frozenset(request.labels.items())
            self._unlimited.pop(labels, None)
            if not answer.limited:
                self._unlimited[labels] = None
            if len(self._unlimited) > _LABEL_SETS_REMEMBERED:
                del self._unlimited[next(iter(self._unlimited))]
        return answer


class BudgetKeeper:
    """Enforces, for one invocation, its own budget, its ancestors' and the standing ones."""

    def __init__(self, invocation: Invocation, checks: BudgetChecks, store: RunStore) -> None:
        self._invocation = invocation
        self._checks = checks
        self._store = store
        self._labels = invocation.run.request.labels
        self._budgets = [
            api.RunBudget(run_id=above.run.id, limit=limit_from(above.run.request.budget))
            for above in invocation.lineage
            if above.run.request.budget != Budget()
        ]
        self._limited = bool(self._budgets)
        self._unlimited_until = 0.0
        self._admitted: list[LiveAttempt] = []
        self._checking: asyncio.Task[None] | None = None
        self._unchecked = False
        # Why a call was refused by a budget that covers more than this run.
        self.refusal_from_above = ""

    def of_sub_run(self, invocation: Invocation) -> BudgetKeeper:
        return BudgetKeeper(invocation, self._checks, self._store)

    def apply_to(self, work: Work) -> bool:
        if self._limited or work.max_cost_usd is not None:
            return True
        return bool(self._labels) and bool(
            work.provider or time.monotonic() > self._unlimited_until
        )

    async def admit(self, attempt: LiveAttempt) -> None:
        """Returns when the attempt may go on, or has been stopped."""
        invocation, request = self._invocation, self._request()
        request.call.CopyFrom(_planned(attempt, invocation.number))
        while answer := await self._ask_to_start(request, attempt.work):
            if answer.verdict != api.BUDGET_VERDICT_WAIT:
                self._obey(answer, attempt)
                break
            with invocation.waiting(answer.reason):
                await asyncio.sleep(_ASK_AGAIN_SECONDS)
        unmeasured = invocation.top.run.resume_state.unmeasured_node
        if unmeasured and self._limited and attempt.work.provider:
            detail = (
                f"the model of node {unmeasured} reported no usage, so the budget cannot be kept; "
                "resuming allows more calls"
            )
            self.refusal_from_above = detail
            attempt.block.stop(Stopped(StopReason.BUDGET, detail))
        self._admitted.append(attempt)

    async def note_answer(self, attempt: LiveAttempt) -> None:
        """An answer whose cost is unknown must not pass as zero, even after a crash."""
        if self._limited and not attempt.spending.has_counts:
            top = self._invocation.top
            before = top.run
            top.note_unmeasured(attempt.events.node_id)
            await self._store.change(before, top.run)

    def forget(self, attempt: LiveAttempt) -> None:
        if attempt in self._admitted:
            self._admitted.remove(attempt)

    def usage_changed(self) -> None:
        if self._limited or self._capped():
            self._unchecked = True
            if self._checking is None or self._checking.done():
                self._checking = asyncio.create_task(self._check_running())

    def close(self) -> None:
        self._limited = False
        if self._checking:
            self._checking.cancel()

    async def _ask_to_start(
        self, request: api.CheckBudgetRequest, work: Work
    ) -> api.CheckBudgetResponse | None:
        """None if accounting is down, and when last asked no budget covered these labels."""
        checks, answer = self._checks, None
        if (
            self._limited
            or work.max_cost_usd is not None
            or not checks.were_unlimited(self._labels)
        ):
            answer = await checks.ask(request)
        if answer := answer or await checks.ask_briefly(request):
            self._limited = answer.limited
            self._unlimited_until = time.monotonic() + _UNLIMITED_SECONDS
        return answer

    async def _check_running(self) -> None:
        invocation = self._invocation
        while self._unchecked:
            self._unchecked = False
            capped, request = self._capped(), self._request()
            request.running.extend(_planned(attempt, invocation.number) for attempt in capped)
            try:
                async with asyncio.timeout(BLIND_SECONDS):
                    await invocation.journal.commit()
                    answer = await self._checks.ask(request)
            except (TimeoutError, RuntallyError) as error:
                why = str(error) or self._checks.outage.reason or "accounting did not answer"
                detail = f"the budget could not be checked for {BLIND_SECONDS:.0f} s: {why}"
                invocation.nodes.stop(Stopped(StopReason.BUDGET, detail))
                return
            for attempt in (capped[index] for index in answer.over_cap):
                detail = f"it passed its maxBudgetUsd of ${attempt.work.max_cost_usd}"
                attempt.block.stop(Stopped(StopReason.BUDGET, detail))
            unpriced = {(c.node_id, c.iteration, c.attempt) for c in answer.unpriced_calls}
            for attempt in list(self._admitted) if unpriced else ():
                if (attempt.events.node_id, attempt.events.iteration, attempt.number) in unpriced:
                    self._obey(answer, attempt)
            if not answer.only_this_call:
                self._obey(answer)

    def _capped(self) -> list[LiveAttempt]:
        return [attempt for attempt in self._admitted if attempt.work.max_cost_usd is not None]

    def _obey(self, answer: api.CheckBudgetResponse, attempt: LiveAttempt | None = None) -> None:
        if answer.verdict != api.BUDGET_VERDICT_REFUSED:
            return
        why, lineage = Stopped(StopReason.BUDGET, answer.reason), self._invocation.lineage
        if attempt and answer.only_this_call:
            if answer.limited and answer.budget_run_id != self._invocation.run.id:
                self.refusal_from_above = answer.reason
            attempt.block.stop(why)
        else:
            owners = (above for above in lineage if above.run.id == answer.budget_run_id)
            next(owners, lineage[-1]).nodes.stop(why)

    def _request(self) -> api.CheckBudgetRequest:
        run_id = self._invocation.run.id
        return api.CheckBudgetRequest(run_id=run_id, budgets=self._budgets, labels=self._labels)


def _planned(attempt: LiveAttempt, invocation: int) -> api.PlannedCall:
    work = attempt.work
    return api.PlannedCall(
        invocation=invocation,
        node_id=attempt.events.node_id,
        iteration=attempt.events.iteration,
        attempt=attempt.number,
        provider=work.provider,
        model=work.model,
        reserve_usd=None if work.max_cost_usd is None else str(work.max_cost_usd),
    )
