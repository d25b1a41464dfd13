"""A model node's options, checked against what its provider can do."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from executor_service.expressions.scope import Scope
from executor_service.expressions.templates import parse_template
from executor_service.graph.model import Step
from executor_service.nodes.hooks import checked_hooks
from executor_service.nodes.keys import KEBAB_CASE
from executor_service.nodes.kind import Site
from executor_service.nodes.model_keys import McpKeys, ModelChoice, ModelKeys, ThinkingKeys
from executor_service.providers import AgentOptions, get_provider
from service_kit.errors import InvalidArgument, NotFound

_TOOL_LIMITS = ("allowed_tools", "denied_tools")
_NODE_OPTIONS = (
    *_TOOL_LIMITS,
    *("effort", "thinking", "hooks", "skills", "agents", "mcp", "plugins"),
    *("systemPrompt", "fallbackModel", "betas", "sandbox", "settingSources"),
)


def agent_options(
    keys: ModelKeys, choice: ModelChoice, scope: Scope, site: Site
) -> Callable[[Step], AgentOptions]:
    given = _supported(keys, choice, site)
    thinking = given.get("thinking", "")
    fixed = AgentOptions(
        allowed_tools=given.get("allowed_tools"),
        denied_tools=given.get("denied_tools", ()),
        effort=given.get("effort", ""),
        thinking=thinking.type if isinstance(thinking, ThinkingKeys) else thinking,
        thinking_budget_tokens=getattr(thinking, "budgetTokens", None),
        hooks=checked_hooks(given.get("hooks", {}), site),
        skills=given.get("skills", ()),
        mcp=_mcp_servers(keys.mcp_file, site) if "mcp" in given and keys.mcp_file else {},
        plugins=given.get("plugins"),
        fallback_model=given.get("fallbackModel", ""),
        betas=given.get("betas", ()),
        sandbox=given.get("sandbox"),
        setting_sources=given.get("settingSources"),
        web_search_mode=given.get("webSearchMode", ""),
    )
    system_prompt = site.reads(parse_template(given.get("systemPrompt", ""), scope))
    agents: dict[str, dict[str, Any]] = msgspec.to_builtins(given.get("agents", {}))
    for name in agents:
        if not re.fullmatch(KEBAB_CASE, name):
            raise InvalidArgument(f"agent `{name}` needs a kebab-case id, such as code-reviewer")
    texts = {
        name: {
            key: site.reads(parse_template(agent[key], scope)) for key in ("description", "prompt")
        }
        for name, agent in agents.items()
    }

    def render(step: Step) -> AgentOptions:
        rendered = {
            name: agent | {key: text.render(step) for key, text in texts[name].items()}
            for name, agent in agents.items()
        }
        return replace(fixed, system_prompt=system_prompt.render(step), agents=rendered)

    return render


def _supported(keys: ModelKeys, choice: ModelChoice, site: Site) -> dict[str, Any]:
    own = {key: value for key in _NODE_OPTIONS if (value := getattr(keys, key)) is not None}
    if not own.get("denied_tools", True):
        del own["denied_tools"]
    provider = get_provider(choice.provider)
    if "plugins" not in provider.options and own.get("plugins") == ():
        del own["plugins"]
    options = choice.options | own
    for key in [key for key in options if key not in provider.options]:
        unenforced = (
            f"provider {provider.name} cannot enforce `{key}`; remove it or change provider"
        )
        if key in _TOOL_LIMITS:
            raise InvalidArgument(unenforced)
        # A workflow's default is about its agents. A plain API runs nothing and reads nothing.
        if (key in own or provider.bundled_program) and _is_a_guard(key, options[key]):
            site.refuse_ignored(unenforced)
        else:
            site.warn(f"`{key}` is ignored, since provider {provider.name} does not have it")
        del options[key]
    if "sandbox" in options and not isinstance(options["sandbox"].get("enabled"), bool):
        site.refuse_ignored("`sandbox` needs `enabled: true` or `enabled: false`")
    return options


def _is_a_guard(key: str, value: Any) -> bool:
    if key == "sandbox":
        return value.get("enabled") is not False
    if key == "hooks":
        return any(value.values())
    return key in ("settingSources", "plugins")


def _mcp_servers(file: McpKeys, site: Site) -> Mapping[str, Mapping[str, Any]]:
    try:
        servers = msgspec.json.decode(site.file(file.path), type=dict[str, Any])
        return msgspec.convert(servers.get("mcpServers", servers), dict[str, dict[str, Any]])
    except NotFound as error:
        if not file.optional:
            raise
        site.warn(f"{error}, so it runs without these optional MCP servers")
        return {}
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(f"{file.path} must be a JSON map of MCP servers: {error}") from None
