"""Turns the operator's pod template into the Job of one run."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import Struct

from executor_service.graph.model import Container
from executor_service.launchers.folders import RunFolders
from service_kit.errors import FailedPrecondition, InvalidArgument

Manifest = dict[str, Any]

JOB_LABEL, RUN_LABEL, TEAM_LABEL = "runtally/job", "runtally/run", "runtally/team"
HOLDER_ANNOTATION = "runtally/executor"

_VOLUME = "data"
_OF_THE_TEAM = re.compile(r"[a-z0-9][a-z0-9.-]*\.team")
# A Job whose executor is gone stays for this long after its pod has ended.
_KEPT_SECONDS = 60


class PodOrder(Struct, frozen=True):
    """What sets one run's pod apart from the template."""

    folders: RunFolders
    container: Container
    arguments: list[str]
    holder: str


def pod_folders(folders: RunFolders) -> list[Path]:
    """All that a pod sees of the volume. Each is a mount, so no node can make a link of it."""
    own = [folders.data_dir / name for name in ("runs", "workspaces", "locks")]
    return [*own, folders.states, folders.shared_sessions]


def check_template(template: Manifest, name: str) -> None:
    spec = template["spec"]
    has_volume = any(volume["name"] == _VOLUME for volume in spec.get("volumes", ()))
    containers = (*spec["containers"], *spec.get("initContainers", ()))
    mounts = (mount for each in containers for mount in each.get("volumeMounts", ()))
    if not has_volume or any(mount["name"] == _VOLUME for mount in mounts):
        raise FailedPrecondition(
            f"the PodTemplate {name} must have the executors' volume, named `{_VOLUME}`, and must "
            "not mount it, since a pod may see only its own run's folders"
        )


def check_image(image: str, template: Manifest, patterns: tuple[str, ...]) -> None:
    default = template["spec"]["containers"][0]["image"]
    if image not in ("", default) and not any(fnmatchcase(image, each) for each in patterns):
        raise InvalidArgument(
            f"`container.image` is {image[:200]!r}, and this executor allows only "
            f"{', '.join([default, *patterns])}"
        )


def job_manifest(name: str, template: Manifest, order: PodOrder, data_dir: Path) -> Manifest:
    """The Job, and the Secret with its token, both have this name."""
    assert order.folders.team_dir
    team = order.folders.team_dir.name
    pod = _for_team(template, team)
    labels = {JOB_LABEL: name, RUN_LABEL: order.folders.run_id, TEAM_LABEL: team}
    _add(pod.setdefault("metadata", {}), "labels", labels)
    pod["spec"] |= {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    main, asked = pod["spec"]["containers"][0], order.container
    main |= {
        "image": asked.image or main["image"],
        "args": order.arguments,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    _add(main.setdefault("resources", {}), "requests", dict(asked.requests))
    _add(main["resources"], "limits", dict(asked.limits))
    token = {"secretKeyRef": {"name": name, "key": "token"}}
    main.setdefault("env", []).append({"name": "RUNTALLY_TOKEN", "valueFrom": token})
    main.setdefault("volumeMounts", []).extend(
        {"name": _VOLUME, "mountPath": str(path), "subPath": str(path.relative_to(data_dir))}
        for path in pod_folders(order.folders)
    )
    return {
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": {HOLDER_ANNOTATION: order.holder},
        },
        # The executor starts the next pod itself, in a new invocation.
        "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": _KEPT_SECONDS, "template": pod},
    }


def _add(parent: Manifest, key: str, entries: dict[str, str]) -> None:
    parent[key] = parent.get(key, {}) | entries


def _for_team(value: Any, team: str, key: str = "") -> Any:
    """A copy, in which a name such as `providers.team` has become `providers.payments`."""
    if isinstance(value, dict):
        return {name: _for_team(each, team, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_for_team(each, team) for each in value]
    if key.lower().endswith("name") and _OF_THE_TEAM.fullmatch(str(value)):
        return value.removesuffix("team") + team
    return value
