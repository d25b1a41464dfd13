"""What Claude Code is asked about itself. None of this asks a model."""

import asyncio
from collections.abc import Mapping

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.agent_process import Refused
from executor_service.providers.claude.connection import ClaudeProcess
from executor_service.providers.claude.responses import SELLERS
from executor_service.providers.request import AgentOptions, Json, Request
from executor_service.providers.sellers import seller_of

_MCP_POLL_SECONDS = 0.05


def login(claude: ClaudeProcess) -> str | None:
    account = claude.info.get("account") or {}
    if account == {"tokenSource": "none", "apiProvider": "firstParty"}:
        return None
    keys = ("apiKeySource", "subscriptionType", "tokenSource", "apiProvider")
    sources = (str(account.get(key, "none")) for key in keys)
    return next((source for source in sources if source != "none"), "Claude Code's login")


def seller(claude: ClaudeProcess, request: Request) -> str:
    cloud = SELLERS.get((claude.info.get("account") or {}).get("apiProvider", ""))
    return cloud or seller_of(base_url=request.variable("ANTHROPIC_BASE_URL"))


async def reason_not_to_send(claude: ClaudeProcess, options: AgentOptions) -> Failed | None:
    """Claude Code would go on without a server that does not start, or a skill that it lacks."""
    if login(claude) is None:
        return failures.no_login("claude")
    problem = await _mcp_problem(claude) if options.mcp else ""
    if options.skills and not problem:
        problem = await _skill_problem(claude, options.skills)
    return failures.failed("claude", FailureKind.REJECTED, problem) if problem else None


async def has_hooks(claude: ClaudeProcess, *events: str) -> bool:
    """Whether its settings or plugins have a hook for one of these events."""
    listing = await claude.control("get_hooks_listing")
    return any(hook.get("event") in events for hook in listing["hooks"])


async def session_totals(claude: ClaudeProcess) -> Mapping[str, Json]:
    """By model. Sending `/usage` would add to the session, or run a project's own command."""
    match await claude.control("get_usage", skip_behaviors=True):
        case {"session": {"model_usage": dict(totals)}}:
            return totals
    raise Refused("this version of Claude Code does not tell a session's earlier usage")


async def _mcp_problem(claude: ClaudeProcess) -> str:
    while True:
        servers = (await claude.control("mcp_status"))["mcpServers"]
        for server in servers:
            if server["status"] not in ("connected", "pending"):
                reason = server.get("error") or server["status"]
                return f"MCP server {server['name']} did not start: {reason}"
        if all(server["status"] == "connected" for server in servers):
            return ""
        await asyncio.sleep(_MCP_POLL_SECONDS)


async def _skill_problem(claude: ClaudeProcess, asked_for: tuple[str, ...]) -> str:
    skills = (await claude.control("reload_skills"))["skills"]
    known = {name for skill in skills for name in (skill["name"], *skill.get("aliases", ()))}
    # A plugin's skill may be named without its plugin.
    known |= {name.rpartition(":")[2] for name in known}
    missing = ", ".join(name for name in asked_for if name not in known)
    return missing and f"it has no skill {missing} that the model may use"
