"""The project's workflows, and the form that starts one."""

import asyncio
import secrets

from executor_service.workflows.discovery import collect_files, list_workflows
from executor_service.workflows.loader import load_workflow
from runtally.ui.visits import Page, Setup, Visit
from runtally_api.executor.v1.executor_pb2 import WorkflowFiles
from service_kit.errors import NotFound, PermissionDenied


async def page(visit: Visit) -> Page:
    if not visit.visitor.sees_runs:
        raise PermissionDenied("your token may read only figures")
    values = await asyncio.to_thread(_read, visit.setup, visit.given("workflow"))
    values |= {"is_embedded": visit.client.embedded, "once": secrets.token_hex(16)}
    return Page("start.html", values, refresh_seconds=0)


def files_of(setup: Setup, name: str) -> WorkflowFiles:
    """Only of a workflow that is listed, so that a visitor cannot have any file read."""
    for entry in list_workflows(setup.project):
        if entry.name == name:
            return collect_files(str(entry.path), setup.project)
    raise NotFound(f"{setup.project} has no workflow {name!r}")


def _read(setup: Setup, name: str) -> dict[str, object]:
    listed = list_workflows(setup.project)
    chosen = next((entry for entry in listed if entry.name == name or not name), None)
    workflow = None
    if chosen and not chosen.error:
        source = collect_files(str(chosen.path), setup.project)
        workflow = load_workflow(source.files, source.workflow)
    return {"listed": listed, "chosen": chosen, "workflow": workflow}
