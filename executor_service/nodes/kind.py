"""What a kind of node gives the loader, and what the loader offers it in return."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, Protocol, TypeVar

from executor_service.nodes.keys import NodeKeys

if TYPE_CHECKING:
    from executor_service.graph.model import Control, Work

Keys = TypeVar("Keys", bound=NodeKeys)


class Need(NamedTuple):
    """Another file that a node uses, by the name that the node gives it."""

    what: Literal["workflow", "command", "script", "file"]
    name: str


class Site(Protocol):
    """The place in a workflow for which a node is being built."""

    @property
    def ledger_id(self) -> str: ...

    def warn(self, message: str) -> None: ...

    def reads(self, node_ids: Iterable[str], *, ancestors: bool = False) -> None:
        """Declare the nodes whose outputs it uses; with `ancestors`, it must depend on them."""

    def declared_fields(self, node_id: str) -> frozenset[str] | None:
        """The properties of that node's `output_format`, or None if it has none."""

    def script(self, name: str) -> str:
        """A named script's path under `RunContext.files_dir`. Raises InvalidArgument."""


@dataclass(frozen=True, slots=True)
class NodeKind(Generic[Keys]):
    # The struct that a node of this kind is checked against. Other keys warn and are dropped.
    keys: type[Keys]
    # Raises InvalidArgument to refuse the node; the loader adds file, line and node.
    build: Callable[[Keys, Site], Work | Control]
    # The files to send along with the workflow.
    needs: Callable[[Keys], Iterable[Need]] = lambda _: ()
    # Keys that are an error on this kind, with the reason.
    refused: Mapping[str, str] = field(default_factory=dict)
    barrier: bool = False
