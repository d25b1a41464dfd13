"""What the launcher asks of the Kubernetes API. Only this module imports its client."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.operators import exists
from lightkube.resources.batch_v1 import Job
from lightkube.resources.core_v1 import Event, Pod, PodTemplate, Secret
from lightkube.types import CascadeType
from msgspec import Struct

from executor_service.launchers.pods.manifest import JOB_LABEL, Manifest
from service_kit.errors import FailedPrecondition, NotFound, RuntallyError, Unavailable

_MESSAGE_CHARACTERS = 1000
_OVER_QUOTA = "exceeded quota"
# A container that waits for one of these reasons is in no trouble by itself.
_STARTING = ("ContainerCreating", "PodInitializing")


class PodState(Struct, frozen=True):
    has_ended: bool = False
    # What keeps it from starting. Once it has ended: what went wrong, unless it was taken away.
    trouble: str = ""


class Cluster:
    """The executor's namespace. Methods raise Unavailable if trying again may help."""

    def __init__(self) -> None:
        try:
            file = os.environ.get("KUBECONFIG")
            config = KubeConfig.from_file(file) if file else KubeConfig.from_service_account()
            self._client = AsyncClient(config)
        except ConfigError as error:
            raise FailedPrecondition(f"cannot find a Kubernetes cluster: {error}") from None

    async def aclose(self) -> None:
        await self._client.close()

    async def template(self, name: str) -> Manifest:
        with _api_errors():
            found: Manifest = (await self._client.get(PodTemplate, name)).to_dict()["template"]
        return found

    async def create(self, manifest: Manifest, token: str) -> None:
        """The Job owns the token's Secret, which therefore goes when the Job does."""
        with _api_errors():
            job = (await self._create(Job, manifest))["metadata"]
            owner = {
                "apiVersion": "batch/v1",
                "kind": "Job",
                "name": job["name"],
                "uid": job["uid"],
            }
            about = {"name": job["name"], "labels": job["labels"], "ownerReferences": [owner]}
            secret = {"metadata": about, "stringData": {"token": token}}
            await self._create(Secret, secret)

    async def delete(self, job: str) -> None:
        with suppress(NotFound), _api_errors():
            await self._client.delete(Job, job, cascade=CascadeType.BACKGROUND)

    async def jobs(self) -> list[Manifest]:
        """Those of every executor."""
        return await self._list(Job, labels={JOB_LABEL: exists()})

    async def state_of(self, job: str) -> PodState:
        for pod in await self._list(Pod, labels={JOB_LABEL: job}):
            state = state_from(pod)
            if state == PodState() and pod.get("status", {}).get("phase") == "Pending":
                return PodState(trouble=await self._warning_about(pod["metadata"]["name"]))
            return state
        for found in await self._list(Job, labels={JOB_LABEL: job}):
            if not any(found.get("status", {}).get(count) for count in ("failed", "succeeded")):
                return state_without_pod(await self._warning_about(job))
        return PodState(has_ended=True)

    async def _warning_about(self, name: str) -> str:
        """Only events tell of a volume that cannot be mounted, or of a quota that is used up."""
        events = await self._list(Event, fields={"involvedObject.name": name, "type": "Warning"})
        return _said(events[-1]) if events else ""

    async def _create(self, kind: Any, manifest: Manifest) -> Any:
        return (await self._client.create(kind.from_dict(manifest))).to_dict()

    async def _list(self, kind: Any, **selectors: Any) -> list[Manifest]:
        with _api_errors():
            return [each.to_dict() async for each in self._client.list(kind, **selectors)]


def state_from(pod: Manifest) -> PodState:
    status, main = pod.get("status", {}), pod["spec"]["containers"][0]["name"]
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    statuses = {each["name"]: each for each in status.get("containerStatuses", ())}
    container = statuses.get(main, {}).get("state", {})
    if (ended := container.get("terminated")) or status.get("phase") in ("Failed", "Succeeded"):
        is_taken_away = "deletionTimestamp" in pod["metadata"] or (
            conditions.get("DisruptionTarget", {}).get("status") == "True"
        )
        if is_taken_away or (ended and not ended["exitCode"] and "reason" not in status):
            return PodState(has_ended=True)
        exit_status = f" (exit status {ended['exitCode']})" if ended else ""
        return PodState(True, (_said(status) or _said(ended or {}) or "it failed") + exit_status)
    if (scheduling := conditions.get("PodScheduled")) and scheduling["status"] == "False":
        return PodState(trouble=_said(scheduling))
    waiting = container.get("waiting", {})
    return PodState(trouble="" if waiting.get("reason") in _STARTING else _said(waiting))


def state_without_pod(warning: str) -> PodState:
    """A pod that a LimitRange or a policy refuses is refused for good. A quota frees up."""
    is_refused = " is forbidden: " in warning or " is invalid: " in warning
    return PodState(is_refused and _OVER_QUOTA not in warning, warning)


def _said(about: Manifest) -> str:
    message = about.get("message", "").strip()[-_MESSAGE_CHARACTERS:]
    return ": ".join(filter(None, [about.get("reason"), message]))


@contextmanager
def _api_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        code, message = error.status.code or 500, error.status.message or ""
        kind: type[RuntallyError] = NotFound if code == 404 else FailedPrecondition
        if code in (409, 429) or code >= 500 or _OVER_QUOTA in message:
            kind = Unavailable
        raise kind(f"Kubernetes says: {message}") from None
    except httpx2.HTTPError as error:
        raise Unavailable(f"Kubernetes cannot be reached: {error!r}") from None
