"""Holds calls back, and stops them, on accounting's word. The executor adds nothing up itself."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING

from executor_service.graph.model import Budget, Work
from executor_service.graph.outcomes import Stopped, StopReason
from runtally_api.accounting.v1 import budgets_pb2 as api
from service_kit.errors import InvalidArgument, RuntallyError

if TYPE_CHECKING:
    from executor_service.engine.attempts import LiveAttempt
    from executor_service.engine.invocation import Invocation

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


class BudgetKeeper:
    """Enforces, for one invocation, its own budget, its ancestors' and the standing ones."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._labels = invocation.run.request.labels
        self._budgets = [
            api.RunBudget(run_id=above.run.id, limit=limit_from(above.run.request.budget))
            for above in invocation.lineage
            if above.run.request.budget != Budget()
        ]
        self._limited = bool(self._budgets)
        self._unlimited_until = 0.0
        self._capped: list[LiveAttempt] = []
        self._checking: asyncio.Task[None] | None = None
        self._unchecked = False
        # On the top-level run: a node whose model answered, under a budget, and reported nothing.
        self.unmeasured_node = ""
        # Why a call was refused by a budget that covers more than this run.
        self.refusal_from_above = ""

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
        try:
            while answer := await self._ask_to_start(request, attempt.work):
                if answer.verdict != api.BUDGET_VERDICT_WAIT:
                    self._obey(answer, attempt)
                    break
                invocation.waiting_for = answer.reason
                await asyncio.sleep(_ASK_AGAIN_SECONDS)
        finally:
            invocation.waiting_for = ""
        unmeasured = invocation.lineage[-1].budgets.unmeasured_node
        if unmeasured and self._limited and attempt.work.provider:
            detail = (
                f"the model of node {unmeasured} reported no usage, so the budget cannot be kept; "
                "resuming allows more calls"
            )
            self.refusal_from_above = detail
            attempt.block.stop(Stopped(StopReason.BUDGET, detail))
        if attempt.work.max_cost_usd is not None:
            self._capped.append(attempt)

    def note_answer(self, attempt: LiveAttempt) -> None:
        """A model has answered. If its cost is unknown, it must not pass as zero."""
        if self._limited and not attempt.has_counts:
            self._invocation.lineage[-1].budgets.unmeasured_node = attempt.events.node_id

    def forget(self, attempt: LiveAttempt) -> None:
        if attempt in self._capped:
            self._capped.remove(attempt)

    def usage_changed(self) -> None:
        if self._limited or self._capped:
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
        plant, labels = self._invocation.plant, frozenset(self._labels.items())
        ask = partial(plant.ledger.check_budget, request)
        if self._limited or work.max_cost_usd is not None or labels not in plant.unlimited_labels:
            self._invocation.waiting_for = "a check of its budget"
            answer = await plant.accounting.retry_until_available(ask)
        else:
            try:
                async with asyncio.timeout(0 if plant.accounting.reason else _UNLIMITED_SECONDS):
                    answer = await ask()
            except (TimeoutError, RuntallyError):
                return None
        self._limited = answer.limited
        self._unlimited_until = time.monotonic() + _UNLIMITED_SECONDS
        if not self._budgets:
            plant.note_limited(labels, answer.limited)
        return answer

    async def _check_running(self) -> None:
        invocation = self._invocation
        while self._unchecked:
            self._unchecked = False
            capped, request = list(self._capped), self._request()
            request.running.extend(_planned(attempt, invocation.number) for attempt in capped)
            try:
                async with asyncio.timeout(BLIND_SECONDS):
                    await invocation.journal.commit()
                    ask = partial(invocation.plant.ledger.check_budget, request)
                    answer = await invocation.plant.accounting.retry_until_available(ask)
            except (TimeoutError, RuntallyError) as error:
                why = str(error) or invocation.plant.outage or "accounting did not answer"
                detail = f"the budget could not be checked for {BLIND_SECONDS:.0f} s: {why}"
                invocation.scope.stop(Stopped(StopReason.BUDGET, detail))
                return
            for attempt in (capped[index] for index in answer.over_cap):
                detail = f"it passed its maxBudgetUsd of ${attempt.work.max_cost_usd}"
                attempt.block.stop(Stopped(StopReason.BUDGET, detail))
            self._obey(answer)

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
            next(owners, lineage[-1]).scope.stop(why)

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
