"""Which provider and model a node gets: tiers, aliases, defaults and a run's overrides."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from executor_service.nodes.kind import Site, Unsupported
from executor_service.nodes.model_keys import Asked, ModelChoice, ModelDefaults, Written
from executor_service.providers import EFFORTS, PROVIDERS
from executor_service.workflows.config import UNSUPPORTED_PROVIDERS, Assistant, Config, Preset
from executor_service.workflows.problems import suggestion
from service_kit.errors import InvalidArgument

_TIERS = ("small", "medium", "large")
_CLAUDE_CODE_ALIAS = re.compile(r"(haiku|sonnet|opus|opusplan|fable)(\[\w+\])?", re.IGNORECASE)
# The names that plainly belong to some providers, with those providers.
_OWNERS = {
    _CLAUDE_CODE_ALIAS: ("claude",),
    re.compile(r"claude-.*|(\w+\.)?anthropic\.claude-.*", re.IGNORECASE): ("claude", "anthropic"),
    re.compile(r"gpt-\d.*|o\d(-.*)?|codex-.*", re.IGNORECASE): ("codex", "openai"),
}


class _Resolved(Struct, frozen=True):
    provider: str
    model: str
    tier: str | None = None
    preset: Preset | None = None
    warning: str = ""
    # What a workflow or an option wrote as `model`. None if the config or the provider chose.
    asked: Asked | None = None
    # Says so, if a model that was written further out is not this node's.
    not_inherited: str = ""


def check_provider_is_known(name: str, origin: str = "") -> None:
    if name not in PROVIDERS and name not in UNSUPPORTED_PROVIDERS:
        hint = suggestion(name, PROVIDERS) or f"; use {', '.join(PROVIDERS)}"
        raise InvalidArgument(f"there is no provider `{name}`{origin}{hint}")


def _preferred(written: Written, config: Config) -> Asked:
    """Of a list of models, the first alias that the config defines, else the last entry."""
    if not isinstance(written.model, tuple):
        return Asked(written.provider, written.model)
    *aliases, last = written.model
    for name in aliases:
        if not name.startswith("@"):
            raise InvalidArgument(
                f"in a list as `model`, all but the last are aliases, so `{name}` would always be "
                "chosen; for a model to use when another fails, set `fallbackModel`"
            )
    return Asked(written.provider, next(filter(config.aliases.__contains__, aliases), last))


def choose_model(
    written: Sequence[Written],
    defaults: ModelDefaults,
    config: Config,
    override: Asked,
    site: Site,
) -> tuple[ModelChoice, str]:
    """`written` runs from the workflow in to the node.

    Also returns the model to put in the node's digest: see `Tier.first_model`.
    """
    levels = [_preferred(each, config) for each in written]
    chosen = _defaults_of(_default_provider(config), config)
    if override.provider and override.model:
        levels = []
    for level in levels:
        if override.model and level.model and level.model.startswith("@"):
            # The alias is replaced, so it need not exist.
            level = level if level.model in config.aliases else Asked(level.provider, None)
        chosen = _narrow(chosen, level, config)
    if override.provider or override.model:
        chosen = _overridden(chosen, override, config)
    elif chosen.warning:
        site.warn(chosen.warning)
    named_here = chosen.provider in (level.provider for level in levels)
    check_provider_is_known(chosen.provider, "" if named_here else " (from config.yaml)")
    _check_can_call(chosen)
    if chosen.not_inherited:
        site.warn(f"{chosen.not_inherited}, so it uses the default model of {chosen.provider}")
    if complaint := _complaint_about_owner(chosen, override):
        site.refuse_ignored(complaint)
    choice = ModelChoice(
        provider=chosen.provider,
        model=chosen.model,
        options=_default_options(chosen, defaults, config),
        persist_session=defaults.persist_sessions,
    )
    if chosen.tier and chosen.preset is not config.tiers.get(chosen.tier):
        return choice, PROVIDERS[chosen.provider].tiers[chosen.tier].first_model or chosen.model
    return choice, chosen.model


def _default_provider(config: Config) -> str:
    return config.assistant or config.defaultAssistant or "claude"


def _defaults_of(provider: str, config: Config) -> _Resolved:
    return _Resolved(provider, config.assistants.get(provider, Assistant()).model or "")


def _narrow(outer: _Resolved, asked: Asked, config: Config) -> _Resolved:
    provider, name = asked.provider or outer.provider, asked.model
    if not name:
        return outer if provider == outer.provider else _other_provider(outer, provider, config)
    if name in _TIERS:
        check_provider_is_known(provider)
        owner = provider if provider in PROVIDERS else _default_provider(config)
        preset = config.tiers.get(name) or _built_in_tier(owner, name)
    elif name.startswith("@"):
        if name not in config.aliases:
            hint = suggestion(name, config.aliases) or "; add it under `aliases` in config.yaml"
            raise InvalidArgument(f"there is no model alias `{name}`{hint}")
        preset = config.aliases[name]
    else:
        return _Resolved(provider, name, asked=asked)
    warning = ""
    if asked.provider and asked.provider != preset.provider:
        warning = f"`{name}` is a model of {preset.provider}, which replaces provider {provider}"
    tier = name if name in _TIERS else None
    return _Resolved(preset.provider, preset.model, tier, preset, warning, asked)


def _other_provider(outer: _Resolved, provider: str, config: Config) -> _Resolved:
    message = outer.not_inherited
    if outer.asked:
        message = (
            f"a node with its own `provider` does not inherit the model `{outer.asked.model}`, "
            f"which is set for {outer.provider}"
        )
    return replace(_defaults_of(provider, config), not_inherited=message)


def _built_in_tier(provider: str, name: str) -> Preset:
    if provider not in PROVIDERS:
        # Refused later, by the provider's name, unless an override replaces it.
        return Preset(provider=provider, model=name)
    tier = PROVIDERS[provider].tiers[name]
    return Preset(provider=provider, model=tier.model, effort=tier.effort or None)


def _overridden(chosen: _Resolved, override: Asked, config: Config) -> _Resolved:
    if override.model:
        chosen = _narrow(chosen, override, config)
    if not override.provider or override.provider == chosen.provider:
        return chosen
    # One provider's model means nothing to another, but a tier does.
    if chosen.tier:
        preset = _built_in_tier(override.provider, chosen.tier)
        return _Resolved(preset.provider, preset.model, chosen.tier, preset)
    if override.model:
        raise InvalidArgument(f"`{override.model}` is not a model of {override.provider}")
    return _defaults_of(override.provider, config)


def _check_can_call(chosen: _Resolved) -> None:
    if chosen.provider in UNSUPPORTED_PROVIDERS:
        raise Unsupported(
            f"provider {chosen.provider} is not supported; "
            f"pass --provider with one of {', '.join(PROVIDERS)}"
        )
    if PROVIDERS[chosen.provider].needs_model and not chosen.model:
        complaint = f"provider {chosen.provider} has no default model; set `model`"
        if chosen.not_inherited:
            complaint += f" here, since {chosen.not_inherited}"
        raise InvalidArgument(complaint)


def _complaint_about_owner(chosen: _Resolved, override: Asked) -> str:
    """A gateway can serve any model, so the config is believed, as is a plain API named with it."""
    if chosen.preset or not chosen.asked:
        return ""
    names_a_plain_api = chosen.asked.provider and PROVIDERS[chosen.provider].needs_model
    if names_a_plain_api and not _CLAUDE_CODE_ALIAS.fullmatch(chosen.model):
        return ""
    for pattern, owners in _OWNERS.items():
        if pattern.fullmatch(chosen.model) and chosen.provider not in owners:
            option = "--model " if override.model else ""
            return (
                f"`{option}{chosen.model}` is a model of {owners[0]}, and this node calls "
                f"{chosen.provider}; use a tier ({', '.join(_TIERS)}) or the provider {owners[0]}. "
                "If a gateway serves it, make it an alias in config.yaml"
            )
    return ""


def _default_options(chosen: _Resolved, defaults: ModelDefaults, config: Config) -> dict[str, Any]:
    assistant = config.assistants.get(chosen.provider, Assistant())
    preset = chosen.preset or Preset(provider=chosen.provider, model=chosen.model)
    options = {
        "effort": defaults.effort
        or defaults.modelReasoningEffort
        or (preset.effort if preset.effort in EFFORTS else assistant.modelReasoningEffort),
        "thinking": defaults.thinking or preset.thinking,
        "fallbackModel": defaults.fallbackModel,
        "betas": defaults.betas,
        "sandbox": defaults.sandbox,
        "webSearchMode": defaults.webSearchMode or assistant.webSearchMode,
        "settingSources": assistant.settingSources,
    }
    return {key: value for key, value in options.items() if value is not None}
