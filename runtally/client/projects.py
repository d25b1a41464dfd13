"""Finds the project that a directory belongs to, and its workflows."""

import os
import re
import stat
from pathlib import Path

from runtally_api.executor.v1.executor_pb2 import WorkflowFiles
from service_kit.errors import InvalidArgument
from service_kit.home import home_dir

StrPath = str | os.PathLike[str]

_UNDECODABLE = re.compile("[\udc80-\udcff]")
_MARKS = (".runtally", ".archon")


def read_workflow(workflow: StrPath, project: StrPath = ".") -> WorkflowFiles:
    """Gather the files of a workflow, given by name or path. They can start many runs."""
    from executor_service.workflows.discovery import collect_files

    return collect_files(os.fspath(workflow), project_root(project))


def project_root(start: StrPath = ".") -> Path:
    """The nearest folder at or above `start` with workflows or a repository, else `start`."""
    if not os.path.isdir(start):
        raise InvalidArgument(f"the project {os.fspath(start)} is not a directory")
    try:
        here = folder = os.path.realpath(start)
    except FileNotFoundError:
        raise InvalidArgument("the current directory has been removed") from None
    if _UNDECODABLE.search(here):
        raise InvalidArgument(f"the path {here!a} is not valid UTF-8; rename the folder")
    while not _is_project(folder):
        folder, below = os.path.dirname(folder), folder
        if folder == below or _is_public(folder):
            return Path(here)
    return Path(folder)


def _is_public(folder: str) -> bool:
    """Workflows are code, and anyone can leave some in a folder like /tmp."""
    return bool(os.stat(folder).st_mode & stat.S_IWOTH)


def _is_project(folder: str) -> bool:
    # An empty `.git` folder, such as Codex's sandbox makes, is no repository.
    if any(os.path.isfile(os.path.join(folder, mark)) for mark in (".git", ".git/HEAD")):
        return True
    marks = (os.path.join(folder, mark) for mark in _MARKS)
    found = {os.path.realpath(mark) for mark in marks if os.path.exists(mark)}
    # These hold the user's own workflows and settings, for every project.
    personal = [str(home_dir()), os.path.expanduser("~/.archon")] if found else []
    return bool(found - {os.path.realpath(path) for path in personal})
