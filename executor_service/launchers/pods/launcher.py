"""The launcher that runs each run's nodes in the pod of a Job."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from functools import partial

from msgspec.structs import replace

from executor_service.graph.model import Container, Workflow
from executor_service.launchers.folders import RunFolders
from executor_service.launchers.interface import Host, Launcher, Owner
from executor_service.launchers.pods import manifest
from executor_service.launchers.pods.cluster import Cluster
from executor_service.launchers.pods.listener import Listener
from executor_service.launchers.pods.run_pod import PodTools, RunPod, waiting_subject
from executor_service.lifecycle.run import Request, Run
from executor_service.settings import ExecutorSettings, PodSettings
from service_kit.background import in_background
from service_kit.errors import FailedPrecondition, InvalidArgument, Unavailable
from service_kit.home import private_dir

_SWEEP_SECONDS = 3.0
# Pods that only serve a diff, a fork or a clean.
_ERRAND_PODS = 8


class PodLauncher:
    """Implements `Launcher`."""

    def __init__(
        self,
        settings: PodSettings,
        tools: PodTools,
        holder: str,
        local: Launcher,
        workflow_of: Callable[[Run], Awaitable[Workflow]],
        is_alive: Callable[[str], Awaitable[bool]],
    ) -> None:
        """`local` does the errands of runs that were started without a pod."""
        self._settings = settings
        self._tools = tools
        self._holder = holder
        self._local = local
        self._workflow_of = workflow_of
        self._is_alive = is_alive
        self._template: manifest.Manifest = {}
        self._pods: set[RunPod] = set()
        self._errand_pods = asyncio.Semaphore(_ERRAND_PODS)
        # By run, what keeps the pods of other executors from starting.
        self._troubles: dict[str, str] = {}

    def admit(self, run_id: str, request: Request, workflow: Workflow) -> tuple[Request, list[str]]:
        if request.workspace.directory:
            raise InvalidArgument(
                "this executor runs each run in a pod, which has none of your directories; "
                "give it a repository to clone with --git-url, or use --empty"
            )
        manifest.check_image(workflow.container.image, self._template, self._settings.images)
        warnings = []
        if any(target.can_read_its_machine for target in workflow.settings.notify):
            warnings.append(
                "a target of `notify` is ignored: a run in a pod can notify only a plain URL, with "
                "no variables and no Apprise options"
            )
        return replace(request, pod_folder=run_id), warnings

    @asynccontextmanager
    async def open(self, run: Run, owner: Owner | None = None) -> AsyncIterator[Host]:
        if not run.request.pod_folder:
            if owner:
                raise FailedPrecondition(
                    "it was started without a pod, so it needs an executor with --launcher local"
                )
            async with self._local.open(run) as host:
                yield host
            return
        pod = RunPod(self._tools, run.id, partial(self._describe, run, bool(owner)), owner)
        async with nullcontext() if owner else self._errand_pods:
            self._pods.add(pod)
            try:
                yield pod.host
            finally:
                self._pods.discard(pod)
                await pod.remove()

    def beat(self, seconds: float) -> None:
        self._tools.trusted_until = asyncio.get_running_loop().time() + seconds
        for pod in self._pods:
            pod.beat()

    def waiting_for(self, run: Run) -> str:
        trouble = self._troubles.get(run.id)
        return waiting_subject(trouble) if trouble else ""

    async def read_template(self) -> manifest.Manifest:
        template = await self._tools.cluster.template(self._settings.template)
        manifest.check_template(template, self._settings.template)
        self._template = template
        return template

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(Unavailable):
                await self._sweep()

    async def _sweep(self) -> None:
        """Remove the Jobs that nobody waits for, and note why others' pods do not start."""
        cluster, troubles, alive = self._tools.cluster, {}, {self._holder: True}
        for job in await cluster.jobs():
            about = job["metadata"]
            name, holder = about["name"], about["annotations"][manifest.HOLDER_ANNOTATION]
            if holder not in alive:
                alive[holder] = await self._is_alive(holder)
            is_ours = holder == self._holder
            if not alive[holder] or (is_ours and all(pod.job != name for pod in self._pods)):
                await cluster.delete(name)
            elif not (is_ours or job.get("status", {}).get("ready")):
                state = await cluster.state_of(name)
                if not state.has_ended:
                    troubles[about["labels"][manifest.RUN_LABEL]] = state.trouble
        self._troubles = troubles

    async def _describe(self, run: Run, runs_nodes: bool, name: str) -> manifest.Manifest:
        """An errand gets the template's own image, whatever has become of the workflow's."""
        tools, template = self._tools, await self.read_template()
        container = (await self._workflow_of(run)).container if runs_nodes else Container()
        manifest.check_image(container.image, template, self._settings.images)
        folders = RunFolders.of(tools.data_dir, run)
        # The kubelet would make them for root.
        await asyncio.to_thread(lambda: list(map(private_dir, manifest.pod_folders(folders))))
        arguments = [
            *("serve", "pod", f"--executor={tools.listener.address}"),
            f"--data-dir={tools.data_dir}",
        ]
        order = manifest.PodOrder(folders, container, arguments, self._holder)
        return manifest.job_manifest(name, template, order, tools.data_dir)


@asynccontextmanager
async def open_pod_launcher(
    settings: ExecutorSettings,
    holder: str,
    local: Launcher,
    workflow_of: Callable[[Run], Awaitable[Workflow]],
    is_alive: Callable[[str], Awaitable[bool]],
) -> AsyncIterator[PodLauncher]:
    assert settings.pods and settings.trusted_seconds
    listener = Listener()
    async with aclosing(Cluster()) as cluster, listener.serving(settings.pods.listen):
        tools = PodTools(cluster, listener, settings.data_dir, settings.trusted_seconds)
        launcher = PodLauncher(settings.pods, tools, holder, local, workflow_of, is_alive)
        await launcher.read_template()
        async with in_background(launcher.keep_sweeping):
            yield launcher
