"""What the engine offers to node kinds and providers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from executor_service.graph.model import Graph, ProjectSettings, Workflow
    from executor_service.graph.outcomes import Cancelled, Completed, Ended, Paused
    from runtally_api.accounting.v1.events_pb2 import Usage


class RunContext(Protocol):
    """The run that a node belongs to. Each directory is created when it is first asked for."""

    @property
    def run_id(self) -> str: ...
    @property
    def workflow_name(self) -> str: ...
    @property
    def message(self) -> str: ...
    @property
    def inputs(self) -> Mapping[str, object]: ...
    @property
    def settings(self) -> ProjectSettings: ...
    @property
    def base_branch(self) -> str:
        """Empty if unknown."""

    @property
    def directory(self) -> Path: ...
    @property
    def import_directory(self) -> Path | None:
        """Where `call` nodes find the project's modules. None on a server."""

    @property
    def artifacts_dir(self) -> Path: ...
    @property
    def state_dir(self) -> Path: ...
    @property
    def log_dir(self) -> Path: ...
    @property
    def files_dir(self) -> Path:
        """Holds the run's copy of the workflow's files, under their paths in the bundle."""

    async def load_session(self, key: str) -> str:
        """The session kept under `key` by an earlier run of this workflow in this project."""

    async def keep_session(self, key: str, session_id: str) -> None: ...


@dataclass(frozen=True, slots=True)
class Step:
    """What one node can read."""

    run: RunContext
    # The nodes that have ended, by id: those of its own graph, then of the enclosing ones.
    outcomes: Mapping[str, Ended]
    # Whatever the enclosing control nodes passed to `run_body`; the innermost wins.
    variables: Mapping[str, object]


class Attempt(Protocol):
    """One try of a Work node. Its methods never block, and are safe to call from any thread."""

    @property
    def process_mark(self) -> Mapping[str, str]:
        """Put it in the environment of every process, so that a stop or a crash can end them."""

    @property
    def usage_file(self) -> Path:
        """$RUNTALLY_USAGE_FILE. Once asked for, it is read while the attempt runs."""

    @property
    def stopped(self) -> bool: ...

    def mark_sent(self) -> None:
        """Say that tokens may be spent from here on. Until then the attempt is `not_sent`."""

    def report(self, usage: Usage) -> None:
        """Give a response's running figure, which replaces earlier ones with its `response_id`.

        Without an id it is a response of its own. New tokens restart the idle timer.
        """

    def mark_short(self) -> None:
        """Say that something may have been spent and not reported, such as a cut response."""

    def set_session(self, session_id: str) -> None: ...

    def progress(self, activity: str = "") -> None:
        """Restart the idle timer and, if given, say in one line what the agent is doing."""

    def log(self, text: str) -> None:
        """Add to the transcript."""


@dataclass(frozen=True, slots=True)
class Decision:
    decision: str
    comment: str


@dataclass(frozen=True, slots=True)
class ChildRequest:
    workflow: str
    message: str
    inputs: Mapping[str, object]
    # Its position in a fan-out.
    index: int = 0
    own_worktree: bool = False


@dataclass(frozen=True, slots=True)
class ChildEnded:
    run_id: str
    # "completed", "failed" or "cancelled".
    status: str
    error: str
    result: Completed


class Director(Protocol):
    """What a Control node can ask for. It returns a Paused or Cancelled that it is given."""

    async def run_body(
        self, body: Graph, iteration: int, variables: Mapping[str, object]
    ) -> Mapping[str, Ended] | Paused | Cancelled:
        """Run a graph, restoring the nodes that finished this iteration before.

        One iteration may run several bodies, if their nodes differ in `ledger_id`.
        """

    def ask(self, message: str, decisions: tuple[str, ...]) -> Decision | Paused:
        """Open a gate, or take the answer to it.

        An answer is given once. To keep it across later pauses, ask from a body's node that
        completes with the answer as its output.
        """

    def load_child(self, workflow: str) -> Workflow:
        """Raises a RuntallyError if there is no such workflow or it does not load."""

    async def run_child(self, request: ChildRequest) -> ChildEnded | Paused:
        """Start a sub-run, or resume or reuse the one that this request started before."""
