"""A node's `plugins`: Claude Code loads those, and none of the others that are installed."""

import asyncio
from collections.abc import Mapping
from subprocess import DEVNULL, PIPE

import msgspec

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.claude.options import claude_program
from executor_service.providers.programs import program_environment
from executor_service.providers.request import Json, Request


class _Installed(msgspec.Struct):
    id: str


async def plugin_settings(request: Request, mark: Mapping[str, str]) -> Json | Failed:
    """Empty leaves the choice to the user's own settings."""
    named = request.options.plugins
    if named is None:
        return {}
    process = await asyncio.create_subprocess_exec(
        claude_program(),
        *("plugin", "list", "--json"),
        cwd=request.directory,
        env={**program_environment(request), **mark},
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
    return {"enabledPlugins": others | dict.fromkeys(named, True)}
