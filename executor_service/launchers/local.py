"""The launcher that runs nodes beside this process. A run's pod uses its host too."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path

from executor_service.graph.model import Container, Node, Step, Workflow
from executor_service.launchers.attempts import AttemptTimer, LocalAttempt
from executor_service.launchers.errands import Errands
from executor_service.launchers.folders import RunFolders
from executor_service.launchers.interface import Host, News, Order, Owner
from executor_service.launchers.run_context import LiveRunContext, Sessions, load_environment
from executor_service.lifecycle.run import Request, Run
from executor_service.processes.stopping import Stoppable
from executor_service.processes.watchdog import Watchdog
from executor_service.workspaces.branches import IsOver


class LocalLauncher:
    """Implements `Launcher`."""

    def __init__(self, data_dir: Path, watchdog: Watchdog, is_over: IsOver, embedded: bool) -> None:
        self.data_dir = data_dir
        self.watchdog = watchdog
        self.is_over = is_over
        self.embedded = embedded
        self.timer = AttemptTimer()

    def admit(self, run_id: str, request: Request, workflow: Workflow) -> tuple[Request, list[str]]:
        ignored = "`container` is ignored, since this executor runs nodes in no pod"
        return request, [ignored] if workflow.container != Container() else []

    def open(self, run: Run, owner: Owner | None = None) -> AbstractAsyncContextManager[Host]:
        return nullcontext(LocalHost(self, lambda: bool(owner and owner.is_winding_down)))

    def beat(self, seconds: float) -> None:
        self.watchdog.beat(seconds)

    def waiting_for(self, run: Run) -> str:
        return ""


class LocalHost:
    """Implements `Host`."""

    def __init__(self, launcher: LocalLauncher, is_winding_down: Callable[[], bool]) -> None:
        self.errands = Errands(launcher.is_over)
        self._launcher = launcher
        self._is_winding_down = is_winding_down

    @asynccontextmanager
    async def enter(
        self, run: Run, top: Run, workflow: Workflow, files: Mapping[str, str], sessions: Sessions
    ) -> AsyncIterator[LiveRunContext]:
        folders = RunFolders.of(self._launcher.data_dir, run)
        embedded = self._launcher.embedded
        env = await load_environment(top, workflow, embedded)
        context = LiveRunContext(run, top, workflow, files, folders, sessions, env, embedded)
        async with context.at_end:
            yield context

    def attempt(
        self, node: Node, step: Step, order: Order, block: Stoppable, tell: Callable[[News], None]
    ) -> LocalAttempt:
        watchdog, timer = self._launcher.watchdog, self._launcher.timer
        return LocalAttempt(node, step, order, block, tell, watchdog, timer, self._is_winding_down)
