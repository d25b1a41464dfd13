"""The keys that choose a model and steer its agent."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from executor_service.nodes.keys import (
    Milliseconds,
    ModelList,
    ModelName,
    NodeKeys,
    RetryKeys,
    Text,
)

Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max", "ultra", "persistent"]
ThinkingMode = Literal["adaptive", "enabled", "disabled"]
WebSearchMode = Literal["disabled", "cached", "live"]
SettingSources = tuple[Literal["user", "project", "local"], ...]


class ThinkingKeys(Struct, kw_only=True):
    type: ThinkingMode
    budgetTokens: Annotated[int, Meta(gt=0)] | None = None


Thinking = ThinkingMode | ThinkingKeys


class HookKeys(Struct, kw_only=True):
    """A fixed answer to an agent's hook event, for the tools that `matcher` matches."""

    matcher: str = ""
    response: dict[str, Any]
    timeout: Annotated[float, Meta(gt=0, description="In seconds.")] = 60


class AgentKeys(Struct, kw_only=True, omit_defaults=True):
    """A subagent."""

    description: Text
    prompt: Text
    model: Text | None = None
    tools: list[str] | None = None
    disallowedTools: list[str] | None = None
    skills: list[str] | None = None
    maxTurns: Annotated[int, Meta(gt=0)] | None = None


class McpKeys(Struct, kw_only=True):
    """If optional, the node runs without servers when the file is missing or of no use."""

    path: Text
    optional: bool = False


class ResumeKeys(Struct, kw_only=True):
    """Go on from a copy of this ancestor's session."""

    resume: Text


class ModelDefaults(Struct, kw_only=True):
    """What a workflow sets for all its model nodes."""

    provider: Text | None = None
    model: Text | ModelList | None = None
    effort: Effort | None = None
    modelReasoningEffort: Effort | None = None
    thinking: Thinking | None = None
    fallbackModel: Text | None = None
    betas: tuple[str, ...] | None = None
    sandbox: dict[str, Any] | None = None
    webSearchMode: WebSearchMode | None = None
    persist_sessions: bool = False


class ModelKeys(NodeKeys, kw_only=True):
    """The keys of a node that calls a model."""

    provider: Text | None = None
    model: ModelName | None = None
    output_format: dict[str, Any] | None = None
    timeout: Milliseconds | None = None
    idle_timeout: Milliseconds = 1_800_000
    maxBudgetUsd: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    effort: Effort | None = None
    thinking: Thinking | None = None
    allowed_tools: tuple[str, ...] | None = None
    denied_tools: tuple[str, ...] | None = None
    hooks: dict[str, tuple[HookKeys, ...]] | None = None
    skills: tuple[Text, ...] | None = None
    agents: dict[str, AgentKeys] | None = None
    mcp: Text | McpKeys | None = None
    plugins: tuple[Text, ...] | None = None
    systemPrompt: Text | None = None
    fallbackModel: Text | None = None
    betas: tuple[str, ...] | None = None
    sandbox: dict[str, Any] | None = None
    settingSources: SettingSources | None = None

    @property
    def mcp_file(self) -> McpKeys | None:
        return McpKeys(path=self.mcp) if isinstance(self.mcp, str) else self.mcp


class SingleCallKeys(ModelKeys, kw_only=True):
    """The keys of a node that makes one call."""

    retry: RetryKeys | None = None
    context: Literal["fresh", "shared"] | ResumeKeys | None = None
    persist_session: bool | None = None
    mutates_checkout: bool = True


class Written(Struct, frozen=True):
    """What a workflow, a group or a node says, if anything."""

    provider: str | None
    model: ModelName | None


class Asked(Struct, frozen=True):
    """The same with one model chosen from a list, or what the command line says."""

    provider: str | None
    model: str | None


class ModelChoice(Struct, kw_only=True, frozen=True):
    """A node's provider and model, with the options that it gets unless it sets its own."""

    provider: str
    # Empty leaves the choice to the provider.
    model: str = ""
    # By their keys in a workflow file.
    options: dict[str, Any] = {}
    persist_session: bool = False
