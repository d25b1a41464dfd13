"""A node's `plugins`: Claude Code loads those, and none of the others that are installed."""

import asyncio
import json
import os
from subprocess import DEVNULL, PIPE

import msgspec

from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.programs import program_environment
from executor_service.providers.registry import get_provider
from executor_service.providers.request import Request


class _Installed(msgspec.Struct):
    id: str


async def plugin_settings(request: Request, attempt: Attempt) -> str | Failed | None:
    """Settings as JSON. None leaves the choice to the user's own settings."""
    named = request.options.plugins
    if named is None:
        return None
    process = await asyncio.create_subprocess_exec(
        get_provider("claude").bundled_path or "claude",
        *("plugin", "list", "--json"),
        cwd=request.directory,
        env=os.environ | program_environment(request, attempt),
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=PIPE,
    )
    listing, complaint = await process.communicate()
    try:
        installed = {each.id for each in msgspec.json.decode(listing, type=list[_Installed])}
    except msgspec.DecodeError as error:
        reason = complaint.decode(errors="replace").strip() or error
        return failures.failed("claude", FailureKind.REJECTED, f"cannot list its plugins: {reason}")
    for name in named:
        if name not in installed:
            detail = f"plugin {name} is not installed; `claude plugin list` shows those that are"
            return failures.failed("claude", FailureKind.REJECTED, detail)
    others = {name: False for name in installed if not name.endswith("@builtin")}
    return json.dumps({"enabledPlugins": others | dict.fromkeys(named, True)})
