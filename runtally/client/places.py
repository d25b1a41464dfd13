"""Decides where a new run works.

An embedded run works in its project. A remote one gets the workflow's files and nothing else of the
project, unless it is told to.
"""

import asyncio
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from executor_service.workspaces.git import find_checkout
from runtally_api.executor.v1.executor_pb2 import StartRunRequest, WorkflowFiles
from service_kit.errors import FailedPrecondition, InvalidArgument


async def choose_place(
    request: StartRunRequest, project: Path, *, empty: bool, embedded: bool
) -> list[str]:
    """Completes the request's workspace, and returns warnings about it."""
    place = request.workspace
    if empty:
        if place.directory or place.git_url:
            raise InvalidArgument("give one of a directory, a git URL and an empty folder")
    elif embedded:
        if not place.git_url:
            place.directory = os.path.abspath(place.directory or project)
    elif not place.directory:
        if not place.git_url:
            await _check_agents_have_code(request, project)
        return _unsent_variables(project)
    return []


async def _check_agents_have_code(request: StartRunRequest, project: Path) -> None:
    """For a run that would work in an empty folder."""
    checkout = find_checkout(project)
    if checkout is None:
        return
    source = request.source.SerializeToString(deterministic=True)
    if node := await asyncio.to_thread(_agent_node, source, request.provider, request.model):
        raise FailedPrecondition(
            f"the agent of node {node} would work in an empty folder on the executor, and not in "
            f"{checkout}; give --git-url URL for a clone, or --empty if it needs no code (in "
            "Python, `workspace=` or `empty=True`)"
        )


def _unsent_variables(project: Path) -> list[str]:
    """Warnings for a run that does not work in `project`."""
    files = (project / folder / ".env" for folder in (".runtally", ".archon"))
    return [
        f"{file} is not sent to the executor; set its variables there"
        for file in files
        if file.is_file()
    ]


@lru_cache(maxsize=8)
def _agent_node(source: bytes, provider: str, model: str) -> str:
    from executor_service.providers import get_provider
    from executor_service.workflows.loader import list_models

    files = WorkflowFiles.FromString(source)
    with suppress(InvalidArgument):  # The executor says what is wrong with a workflow.
        for use in list_models(files.files, files.workflow, provider=provider, model=model):
            if get_provider(use.provider).bundled_program:
                return use.node
    return ""
