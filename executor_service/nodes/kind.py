"""What a kind of node gives the loader, and what the loader offers it in return."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from msgspec import Struct, field

from executor_service.expressions.references import Reference
from executor_service.expressions.scope import Binding, Scope
from executor_service.expressions.templates import Template
from executor_service.graph.model import Control, Graph, Work
from executor_service.nodes.keys import ModelName, NodeKeys
from executor_service.nodes.model_keys import ModelChoice
from executor_service.nodes.sessions import Lineage
from service_kit.errors import InvalidArgument

Keys = TypeVar("Keys", bound=NodeKeys)


class Unsupported(InvalidArgument):
    """It asks for what runtally cannot honour. The workflows that start it are refused too."""


class Need(NamedTuple):
    """Another file that a node uses, by the name that the node gives it."""

    what: Literal["workflow", "block", "command", "script", "file"]
    name: str


class Parsed(Protocol):
    """A template, condition, binding or shell text."""

    @property
    def scope(self) -> Scope: ...
    @property
    def references(self) -> tuple[Reference, ...]: ...


Expression = TypeVar("Expression", bound=Parsed)


class Body(Struct, frozen=True):
    graph: Graph
    # The nodes whose output may be its own, the first preferred.
    results: tuple[str, ...]
    # Its sinks that wait for a person's answer.
    last_questions: tuple[str, ...]
    # The sessions that an iteration leaves for the next.
    lineage: Lineage | None
    # For what runs after the body, and may read all of it.
    after: Site


class Site(Protocol):
    """The place in a workflow for which a node is being built.

    A file that is missing raises NotFound. Let it pass: the loader warns, and the node fails if
    the run ever reaches it. What is read or chosen here goes into the node's digest.
    """

    @property
    def ledger_id(self) -> str: ...
    @property
    def scope(self) -> Scope: ...
    @property
    def lineage(self) -> Lineage | None:
        """The nodes whose session it may continue."""

    @property
    def starts_block(self) -> bool:
        """It is an entry node of an included block."""

    def warn(self, message: str) -> None: ...

    def refuse_ignored(self, message: str) -> None:
        """Refuse the workflow, because a key that limits or guards something would do nothing.

        This returns, and the node must still be built: a run of the first release only warns.
        """

    def reads_every_input(self) -> None:
        """Its code is not in the workflow's files, so any input's default may matter to it."""

    def reads(self, parsed: Expression, *, ancestors: bool = False) -> Expression:
        """Check its references and wait for their nodes. `ancestors` requires a dependency.

        Use what it returns, which knows the nodes that cannot be waited for.
        """

    def check_code(self, text: str) -> None:
        """Check the names in a shell or script that its parser passes over."""

    def script(self, name: str) -> str:
        """A named script's path under `RunContext.files_dir`."""

    def file(self, path: str) -> str:
        """The text of a file of the project."""

    def command(self, name: str, scope: Scope) -> Template: ...

    def choose_model(self, provider: str | None, model: ModelName | None) -> ModelChoice: ...

    def session_source(self, name: str, provider: str) -> str:
        """The id of the ancestor whose session it asks for."""

    def child(self, workflow: str, inputs: Collection[str]) -> None:
        """Check a workflow that it will start."""

    def body(self, provider: str | None, model: ModelName | None) -> Body:
        """Build the nodes that it holds, with these defaults."""

    def block(self, more_inputs: Mapping[str, Binding]) -> tuple[Graph, str]:
        """Build the workflow that it includes as a graph of its own. Also gives its result node."""

    def helper(self, suffix: str, kind: str, action: Work | Control) -> Graph:
        """A body of one node, which is recorded under this node's id and the suffix."""


class NodeKind(Struct, Generic[Keys], frozen=True):
    # The struct that a node of this kind is checked against. Other keys warn and are dropped.
    keys: type[Keys]
    # Raises InvalidArgument to refuse the node; the loader adds file, line and node.
    build: Callable[[Keys, Site], Work | Control]
    # The files to send along with the workflow.
    needs: Callable[[Keys], Iterable[Need]] = lambda _: ()
    # The JSON Schema of its output, if it has one.
    output_schema: Callable[[Keys], Mapping[str, object] | None] = lambda _: None
    # Without a schema its output is a model's prose, which no `when` should compare.
    gives_prose: bool = False
    # Keys that are an error on this kind, with the reason.
    refused: Mapping[str, str] = field(default_factory=dict)
    # Keys of every other node that mean nothing on this kind.
    ignored: tuple[str, ...] = ()
    barrier: bool = False
    # Its output is a person's answer about the nodes before it, and is no result of a group.
    is_question: Callable[[Keys], bool] = lambda _: False
    # Its own key holds `nodes`.
    has_body: bool = False
