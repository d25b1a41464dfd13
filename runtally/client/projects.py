"""Finds the project that a directory belongs to, and its workflows."""

import os
from pathlib import Path

from runtally_api.executor.v1.executor_pb2 import WorkflowFiles
from service_kit.errors import InvalidArgument
from service_kit.home import home_dir

StrPath = str | os.PathLike[str]

_MARKS = (".runtally", ".archon", ".git")


def read_workflow(workflow: StrPath, project: StrPath = ".") -> WorkflowFiles:
    """Gather the files of a workflow, given by name or path. They can start many runs."""
    from executor_service.workflows.discovery import collect_files

    return collect_files(os.fspath(workflow), project_root(project))


def project_root(start: StrPath = ".") -> Path:
    """The nearest folder at or above `start` with workflows or a repository, else `start`."""
    if not os.path.isdir(start):
        raise InvalidArgument(f"the project {os.fspath(start)} is not a directory")
    try:
        here = Path(start).resolve()
    except FileNotFoundError:
        raise InvalidArgument("the current directory has been removed") from None
    if any(os.path.exists(here / mark) for mark in _MARKS):
        return here
    # These hold the user's own workflows and settings, for every project.
    shared = {home_dir(), Path(os.path.expanduser("~/.archon"))}
    owner = here.stat().st_uid
    for folder in here.parents:
        marks = [folder / mark for mark in _MARKS if folder / mark not in shared]
        # Anyone can put a folder in /tmp, and workflows are code.
        if any(os.path.exists(mark) and mark.stat().st_uid == owner for mark in marks):
            return folder
    return here
