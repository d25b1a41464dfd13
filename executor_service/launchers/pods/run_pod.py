"""The life of one pod: it is created, attaches, may be lost, and is removed."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from executor_service.graph.outcomes import Stopped, StopReason
from executor_service.launchers.interface import Owner
from executor_service.launchers.pods.cluster import Cluster, PodState
from executor_service.launchers.pods.link import Stream
from executor_service.launchers.pods.listener import Listener
from executor_service.launchers.pods.manifest import Manifest
from executor_service.launchers.pods.program import PodSide
from executor_service.launchers.pods.proxy import PodHost
from service_kit.background import stop_task
from service_kit.errors import FailedPrecondition, RuntallyError, Unavailable
from service_kit.logs import get_logger

log = get_logger(__name__)

_EVICTED = Stopped(StopReason.SHUTDOWN, "its pod was taken away")
_LOOK_SECONDS = 1.0
_WIND_DOWN_SECONDS = 0.1
# How long an errand, or a run that has been stopped, waits for a pod that does not start.
_PATIENCE_SECONDS = 30.0
# Of a pod's grace period, this much is left for stopping its nodes.
_STOPPING_SECONDS = 10


@dataclass(slots=True)
class PodTools:
    """What all the pods of an executor share."""

    cluster: Cluster
    listener: Listener
    data_dir: Path
    # How long after a renewal of the lease nodes may run, and until when on the loop's clock.
    trusted_seconds: float
    trusted_until: float = 0.0


def waiting_subject(trouble: str) -> str:
    return f"its pod, which cannot start yet: {trouble}" if trouble else "its pod to start"


class RunPod:
    def __init__(
        self,
        tools: PodTools,
        run_id: str,
        describe: Callable[[str], Awaitable[Manifest]],
        owner: Owner | None,
    ) -> None:
        """`describe` gives the Job of that name."""
        self.host = PodHost(tools.data_dir, self._start, self._on_leaving)
        # The name of its Job, from just before that is created.
        self.job = ""
        self._tools = tools
        self._run_id = run_id
        self._describe = describe
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self._life: asyncio.Task[None] | None = None
        self._attached: asyncio.Future[None] = self._loop.create_future()
        # With what was wrong with its messages, if that was why.
        self._detached: asyncio.Future[str] = self._loop.create_future()
        self._grace_seconds = 0.0

    def beat(self) -> None:
        if self._attached.done():
            self.host.link.tell(PodSide.beat, self._tools.trusted_until - self._loop.time())

    async def remove(self) -> None:
        self.host.link.close(Unavailable("the run's pod has been removed"))
        if self._life:
            await stop_task(self._life)
        if self.job:
            with suppress(RuntallyError):  # The launcher's sweep finds it.
                await self._tools.cluster.delete(self.job)

    def _start(self) -> None:
        self._life = self._life or asyncio.create_task(self._live())

    async def _live(self) -> None:
        try:
            with self._tools.listener.expecting(self._exchange) as token:
                ended = await self._wait_until_attached(token)
            if ended is None:
                await self._wait_until_detached()
                ended = await self._wait_until_ended()
            if ended.trouble:
                raise FailedPrecondition(f"its pod ended: {ended.trouble}")
        except Exception as error:
            self._fail(error)
        else:
            log.warning("pod_lost", run=self._run_id, job=self.job)
            if self._owner:
                self._owner.hand_over(_EVICTED, 0)
            self.host.link.close(Unavailable(_EVICTED.detail))

    def _fail(self, error: Exception) -> None:
        """Another pod would fare no better, so the run fails, and a person can resume it."""
        if not isinstance(error, RuntallyError):
            log.exception("pod_failed", run=self._run_id)
            error = FailedPrecondition(f"internal error: {error!r}")
        if self._owner:
            self._owner.nodes.stop(Stopped(StopReason.LEASE_LOST, str(error)))
        self.host.link.close(error)

    async def _wait_until_attached(self, token: str) -> PodState | None:
        """Gives its state if it has ended first, or if it should not be waited for any longer."""
        owner, is_created, patience = self._owner, False, _PATIENCE_SECONDS
        while not self._attached.done():
            try:
                if is_created:
                    state = await self._tools.cluster.state_of(self.job)
                else:
                    await self._create(token)
                    is_created, state = True, PodState()
            except Unavailable as error:
                state = PodState(trouble=str(error))
            if state.has_ended and not self._attached.done():
                return state
            if owner and owner.is_winding_down and not self._attached.done():
                return PodState(has_ended=True)
            subject = waiting_subject(state.trouble)
            if owner is None or owner.nodes.stopped:
                patience -= _LOOK_SECONDS
                if patience < 0:
                    raise Unavailable(f"run {self._run_id} waited too long for {subject}")
            with owner.waiting(subject) if owner else nullcontext():
                await asyncio.wait([self._attached], timeout=_LOOK_SECONDS)
        return None

    async def _create(self, token: str) -> None:
        # A new name each time, since a try that seemed to fail may have left a Job to be swept.
        self.job = f"runtally-{self._run_id[:12]}-{os.urandom(4).hex()}"
        manifest = await self._describe(self.job)
        grace = manifest["spec"]["template"]["spec"].get("terminationGracePeriodSeconds", 30)
        self._grace_seconds = max(grace - _STOPPING_SECONDS, grace / 2)
        await self._tools.cluster.create(manifest, token)

    async def _exchange(self, stream: Stream) -> None:
        self._attached.set_result(None)
        self.beat()
        fault = ""
        try:
            with suppress(grpc.RpcError, grpc.aio.BaseError):
                await stream.write(b"attached")
                await self.host.link.exchange(stream)
        except Exception as error:
            fault = f"it sent a message that makes no sense: {str(error)[:300]}"
        finally:
            self._detached.set_result(fault)

    async def _wait_until_detached(self) -> None:
        while not self._detached.done():
            if self._owner and self._owner.is_winding_down:
                self.host.link.tell(PodSide.wind_down)
                await asyncio.wait([self._detached])
            await asyncio.wait([self._detached], timeout=_WIND_DOWN_SECONDS)

    async def _wait_until_ended(self) -> PodState:
        """No other pod may begin while this one's agents can still be at work."""
        if fault := self._detached.result():
            return PodState(True, fault)
        silent_at, longest = self._tools.trusted_until, self._tools.trusted_seconds * 2
        if self._owner:
            self._owner.hand_over(_EVICTED, longest)
        while self._loop.time() < silent_at:
            with suppress(RuntallyError):
                if (state := await self._tools.cluster.state_of(self.job)).has_ended:
                    return state
            await asyncio.sleep(_LOOK_SECONDS / 4)
        return PodState(has_ended=True)

    def _on_leaving(self) -> None:
        log.info("pod_leaving", run=self._run_id, job=self.job)
        if self._owner:
            self._owner.hand_over(_EVICTED, self._grace_seconds)
