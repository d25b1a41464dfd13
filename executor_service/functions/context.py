"""What the function of a `call` node is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from executor_service.expressions.environment import run_environment
from executor_service.graph.outcomes import Completed
from executor_service.graph.usage import usage_from_fields
from executor_service.processes.capture import activity_in
from executor_service.processes.environment import attempt_environment, inherited_environment

if TYPE_CHECKING:
    from decimal import Decimal

    from executor_service.expressions.scope import Scope
    from executor_service.graph.model import Attempt, Step


class CallContext:
    """One attempt of a node. It may be used from any thread, and computes only what is asked."""

    __slots__ = ("_attempt", "_inputs", "_scope", "_step")

    def __init__(self, step: Step, attempt: Attempt, scope: Scope) -> None:
        self._step = step
        self._attempt = attempt
        self._scope = scope
        self._inputs: dict[str, Any] | None = None

    @property
    def run_id(self) -> str:
        return self._step.run.run_id

    @property
    def message(self) -> str:
        return self._step.run.message

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The run's inputs, under those of the node's `with`."""
        if self._inputs is None:
            # A copy, because other nodes read the same lists and dicts.
            self._inputs = deepcopy(self._scope.input_values(self._step))
        return self._inputs

    @property
    def outputs(self) -> Mapping[str, str]:
        """The text of each node that has completed, by id. Depend on the nodes that you read."""
        return _Outputs(self._step, self._scope)

    @property
    def directory(self) -> Path:
        """The run's working directory, which need not be that of this process."""
        return self._step.run.directory

    @property
    def artifacts_dir(self) -> Path:
        return self._step.run.artifacts_dir

    @property
    def state_dir(self) -> Path:
        return self._step.run.state_dir

    @property
    def environment(self) -> dict[str, str]:
        """What a bash node gets. A process started with it ends when this attempt is stopped."""
        return {
            **inherited_environment(),
            **run_environment(self._scope, self._step),
            **attempt_environment(self._attempt),
        }

    @property
    def stopped(self) -> bool:
        """The result is no longer wanted. A thread cannot be interrupted, so long work asks."""
        return self._attempt.stopped

    def log(self, text: str) -> None:
        """Add a line to the node's transcript, and show it as what the node is doing."""
        self._attempt.log(f"{text}\n")
        self._attempt.progress(activity_in(str(text)))

    def report_usage(
        self,
        *,
        input_tokens: float | None = None,
        output_tokens: float | None = None,
        model: str | None = None,
        cache_read_tokens: float | None = None,
        cache_write_tokens: float | None = None,
        cache_write_1h_tokens: float | None = None,
        reasoning_tokens: float | None = None,
        cost_usd: float | Decimal | None = None,
    ) -> None:
        """Record one model response. Input includes the cache legs, and output the reasoning."""
        fields = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "model": model,
            "cache_read_tokens": cache_read_tokens,
            "cache_write_tokens": cache_write_tokens,
            "cache_write_1h_tokens": cache_write_1h_tokens,
            "reasoning_tokens": reasoning_tokens,
            "cost_usd": cost_usd,
        }
        self._attempt.report(usage_from_fields(fields))


class _Outputs(Mapping[str, str]):
    def __init__(self, step: Step, scope: Scope) -> None:
        self._outcomes = step.outcomes
        self._producers = scope.producers

    def __getitem__(self, name: str) -> str:
        producer = self._producers.get(name)
        outcome = self._outcomes.get(producer.node_id) if producer else None
        if not isinstance(outcome, Completed):
            raise KeyError(f"no node named {name!r} has completed")
        return outcome.output

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._producers if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
