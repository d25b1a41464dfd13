"""What the engine asks of a launcher, and what it gives in return."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Protocol

from msgspec import Struct

from executor_service.graph.model import Continuation, Node, RunContext, Step, Workflow
from executor_service.graph.outcomes import Completed, Failed, Stopped
from executor_service.launchers.errands import Errands
from executor_service.launchers.run_context import Sessions
from executor_service.lifecycle.run import Request, Run
from executor_service.processes.stopping import Stoppable, StopScope
from runtally_api.accounting.v1.events_pb2 import Usage

Tried = Completed | Failed | Stopped


class Order(Struct, frozen=True):
    """Which attempt to make."""

    node_id: str
    iteration: str
    invocation: int
    number: int
    continues: Continuation | None


class News(Struct, frozen=True):
    """What an attempt has reported since its last news."""

    responses: list[Usage]
    session_id: str
    activity: str


class Spending(Struct, frozen=True):
    """What is known of an attempt's usage at its end."""

    # Those that no news has brought.
    responses: list[Usage]
    session_id: str = ""
    sent: bool = False
    all_reported: bool = True
    has_counts: bool = False


class Owner(Protocol):
    """The invocation that a host works for."""

    @property
    def nodes(self) -> StopScope: ...
    @property
    def is_winding_down(self) -> bool: ...

    def waiting(self, subject: str) -> AbstractContextManager[None]: ...

    def hand_over(self, why: Stopped, seconds: float) -> None:
        """Start no more nodes, and stop the others after this long. The run then goes on anew."""


class HostedAttempt(Protocol):
    async def run(self) -> Tried:
        """Its block cancels this to stop it."""

    async def finish(self, outcome: Tried | None) -> tuple[Tried, Spending]:
        """Call after leaving its block, with what `run` gave or the reason why it was not run.

        Ends what a stop has left running, and returns the outcome that stands.
        """


class Host(Protocol):
    """Has the files and processes of a run and its sub-runs. A pod starts on first use."""

    @property
    def errands(self) -> Errands: ...

    def enter(
        self, run: Run, top: Run, workflow: Workflow, files: Mapping[str, str], sessions: Sessions
    ) -> AbstractAsyncContextManager[RunContext]:
        """The run's nodes can be attempted during this block."""

    def attempt(
        self, node: Node, step: Step, order: Order, block: Stoppable, tell: Callable[[News], None]
    ) -> HostedAttempt: ...


class Launcher(Protocol):
    def admit(self, run_id: str, request: Request, workflow: Workflow) -> tuple[Request, list[str]]:
        """A new run's request as it is to be stored, and warnings. Raises if it cannot run here."""

    def open(self, run: Run, owner: Owner | None = None) -> AbstractAsyncContextManager[Host]:
        """Without an owner the host is only for errands."""

    def beat(self, seconds: float) -> None:
        """The executor has renewed its lease. Nodes may run for this long without another beat."""

    def waiting_for(self, run: Run) -> str:
        """What keeps a run that another executor holds from starting its nodes, as last seen."""
