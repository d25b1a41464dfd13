"""The variables of `.env` files. They are read for each invocation, and never stored."""

import asyncio
import io
import os
from pathlib import Path

from executor_service.workspaces.git import in_main_checkout
from executor_service.workspaces.model import WorkspaceRequest
from service_kit.environment import SECRET_VARIABLES
from service_kit.errors import FailedPrecondition
from service_kit.home import typed_path
from service_kit.masking import hide_variables


async def load_variables(request: WorkspaceRequest, embedded: bool = False) -> dict[str, str]:
    """`read_variables` for the event loop. A password manager's `.env` is a pipe, which blocks."""
    # A clone keeps its URL, so a node's `git remote -v` would show the password in it.
    hide_variables({"GIT_URL": request.git_url})
    # A few looks at a local disk cost less than a thread. A server's volume may hang.
    if (embedded or not request.directory) and not _files(request):
        return {}
    return await asyncio.to_thread(read_variables, request)


def read_variables(request: WorkspaceRequest) -> dict[str, str]:
    """Give it the top-level run's request. The project's files win over the user's."""
    found: dict[str, str] = {}
    for file in _files(request):
        found |= _read(file)
    return {name: value for name, value in found.items() if name not in SECRET_VARIABLES}


def _files(request: WorkspaceRequest) -> list[Path]:
    folders = [str(typed_path(os.environ.get("ARCHON_HOME") or "~/.archon", "ARCHON_HOME"))]
    # A clone's files are left alone: they may be a stranger's, and variables can run code.
    if project := request.directory:
        # Git ignores these files, so a linked worktree seldom has its own.
        for root in dict.fromkeys([str(in_main_checkout(Path(project))), project]):
            folders += [f"{root}/.archon", f"{root}/.runtally"]
    return [Path(file) for folder in folders if os.access(file := f"{folder}/.env", os.F_OK)]


def _read(file: Path) -> dict[str, str]:
    from dotenv.parser import parse_stream

    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise FailedPrecondition(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise FailedPrecondition(f"cannot read {file}: {error.strerror}") from None
    found = {}
    for entry in parse_stream(io.StringIO(text)):
        if entry.error or "\0" in entry.original.string:
            # The entry begins with the blank lines before it. Its text may be a secret.
            raw = entry.original.string
            line = entry.original.line + raw[: -len(raw.lstrip())].count("\n")
            raise FailedPrecondition(f"line {line} of {file} is not NAME=VALUE")
        if entry.key and entry.value is not None:
            found[entry.key] = entry.value
    return found
