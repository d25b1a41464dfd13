"""What a provider is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = Mapping[str, Any]

# From least to most.
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

# Claude Code's.
HOOK_EVENTS = (
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "Notification",
    "UserPromptSubmit",
    "SessionStart",
    "SessionEnd",
    "Stop",
    "SubagentStart",
    "SubagentStop",
    "PreCompact",
    "PermissionRequest",
    "Setup",
    "TeammateIdle",
    "TaskCompleted",
    "Elicitation",
    "ElicitationResult",
    "ConfigChange",
    "WorktreeCreate",
    "WorktreeRemove",
    "InstructionsLoaded",
)


@dataclass(frozen=True, slots=True)
class Hook:
    # Returned to the agent as it is.
    response: Json
    # A regular expression for tool names. Empty matches all.
    matcher: str = ""
    timeout_seconds: float = 60


@dataclass(frozen=True, slots=True)
class AgentOptions:
    """A node's options, named as in a workflow file but in snake case."""

    # None permits every built-in tool, and () none.
    allowed_tools: tuple[str, ...] | None = None
    denied_tools: tuple[str, ...] = ()
    # One of EFFORTS; a provider takes the nearest that it has.
    effort: str = ""
    # "adaptive", "enabled" or "disabled".
    thinking: str = ""
    thinking_budget_tokens: int | None = None
    # By event name.
    hooks: Mapping[str, tuple[Hook, ...]] = field(default_factory=dict)
    skills: tuple[str, ...] = ()
    # Subagents by id, with the keys of a workflow file.
    agents: Mapping[str, Json] = field(default_factory=dict)
    # Servers by name. `$VAR` in their `env` and `headers` is expanded when the call is made.
    mcp: Mapping[str, Json] = field(default_factory=dict)
    system_prompt: str = ""
    fallback_model: str = ""
    betas: tuple[str, ...] = ()
    sandbox: Json | None = None
    setting_sources: tuple[str, ...] | None = None
    # "disabled", "cached" or "live".
    web_search_mode: str = ""


@dataclass(frozen=True, slots=True)
class Request:
    prompt: str
    directory: Path
    # Empty leaves the choice to the provider.
    model: str = ""
    # Beyond `directory` and its git directory.
    writable_directories: tuple[Path, ...] = ()
    # Added to the executor's environment.
    env: Mapping[str, str] = field(default_factory=dict)
    output_schema: Json | None = None
    # The session to go on from. Empty starts a new one.
    session_id: str = ""
    # Go on in a copy, and leave that session as it is.
    fork_session: bool = False
    options: AgentOptions = AgentOptions()


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    session_id: str = ""
    # Set by a provider that hands over the answer to `output_schema` apart from the text.
    json_text: str | None = None
