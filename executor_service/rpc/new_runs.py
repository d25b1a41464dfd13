"""Makes a top-level run for a caller, whether it starts one or forks one."""

import time
from collections.abc import Mapping

from msgspec.structs import replace

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Workflow
from executor_service.lifecycle.run import Request, Run
from executor_service.store.files import Files
from service_kit.callers import Caller
from service_kit.errors import InvalidArgument

MAX_LABELS = 32
MAX_LABEL_CHARACTERS = 200


def new_run(
    run_id: str,
    caller: Caller,
    workflow: Workflow,
    files: Files,
    request: Request,
    original: Run | None = None,
) -> Run:
    """It has no workspace yet. The token's labels replace any of the same name in the request."""
    now, team, labels = time.time(), caller.team, caller.labels
    if original:
        # A fork gets the original's files and sessions, so it stays in the original's team.
        team = original.team
        labels.pop("team", None)
    return Run(
        id=run_id,
        root_id=run_id,
        workflow=workflow.name,
        files_digest=files.digest,
        owner=caller.user,
        project=caller.project,
        caller_key=caller_key(caller),
        team=team,
        request=replace(request, labels=request.labels | labels),
        workspace=None,
        created_at=now,
        updated_at=now,
        queued_at=now,
    )


def caller_key(caller: Caller) -> str:
    """A hash that tells this caller from others, so that `last` can mean their run."""
    if caller.grant.user:
        return short_hash("a token of", caller.user)
    # Without a token the caller is on this machine, whose name may change.
    return short_hash(caller.token, caller.user if caller.token else caller.user.partition("@")[0])


def run_labels(configured: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    labels = {**configured, **given}
    if len(labels) > MAX_LABELS:
        raise InvalidArgument(f"a run may have {MAX_LABELS} labels, not {len(labels)}")
    for key, value in labels.items():
        too_long = max(len(key), len(value)) > MAX_LABEL_CHARACTERS
        if not key or too_long or "\0" in key + value:
            raise InvalidArgument(
                f"label {key[:40]!r} needs a name, and name and value may each have "
                f"{MAX_LABEL_CHARACTERS} characters of text"
            )
    return labels
