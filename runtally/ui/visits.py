"""What a page is given, and what it gives back."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from starlette.datastructures import QueryParams

from runtally.client import AsyncClient
from runtally.ui.activity import Activities


@dataclass(frozen=True)
class Setup:
    # Its workflows are those that can be started.
    project: Path
    time_zone: str
    banner: str


@dataclass(eq=False)
class Visitor:
    client: AsyncClient
    # False for a token that may read only figures.
    sees_runs: bool = True
    activities: Activities = field(default_factory=Activities)

    def asking(self) -> AbstractContextManager[None]:
        return self.client.services.asking()


@dataclass(frozen=True)
class Visit:
    setup: Setup
    visitor: Visitor
    query: QueryParams
    # From the path, on a run's pages.
    run_id: str = ""

    @property
    def client(self) -> AsyncClient:
        return self.visitor.client

    def given(self, name: str) -> str:
        return self.query.get(name, "").strip()


@dataclass(frozen=True)
class Page:
    template: str
    values: Mapping[str, object]
    # The run whose changes outdate it. Empty for any run.
    run_id: str = ""
    # It is drawn this often anyway, for what is not in the feed: transcripts, imports, budgets.
    # 0 if it is not live.
    refresh_seconds: float = 10


PageMaker = Callable[[Visit], Awaitable[Page]]
