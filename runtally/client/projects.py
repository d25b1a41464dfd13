"""Finds the project that a directory belongs to, and its workflows."""

import os
import re
import stat
from itertools import takewhile
from pathlib import Path

from runtally_api.executor.v1.executor_pb2 import WorkflowFiles
from service_kit.errors import InvalidArgument
from service_kit.home import home_dir

StrPath = str | os.PathLike[str]

_UNDECODABLE = re.compile("[\udc80-\udcff]")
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
    if _UNDECODABLE.search(str(here)):
        raise InvalidArgument(f"the path {str(here)!a} is not valid UTF-8; rename the folder")
    for folder in (here, *takewhile(_is_not_public, here.parents)):
        if _is_project(folder):
            return folder
    return here


def _is_not_public(folder: Path) -> bool:
    """Workflows are code, and anyone can leave some in a folder like /tmp."""
    return not folder.stat().st_mode & stat.S_IWOTH


def _is_project(folder: Path) -> bool:
    # These hold the user's own workflows and settings, for every project.
    personal = {home_dir(), Path(os.path.expanduser("~/.archon"))}
    return any(os.path.exists(folder / mark) and folder / mark not in personal for mark in _MARKS)
