"""config.yaml: the keys that we act on. Archon's file holds many more, which are passed over."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from executor_service.graph.model import ProjectSettings
from executor_service.graph.targets import Target
from executor_service.nodes.keys import Text
from executor_service.nodes.model_keys import Effort, SettingSources, Thinking, WebSearchMode
from executor_service.workflows.guards import is_guard
from executor_service.workflows.problems import Location, Problems, suggestion
from executor_service.workflows.shapes import convert, key_names, parse_mapping, without_bad_values

UNSUPPORTED_PROVIDERS = ("pi", "opencode", "copilot")
_ARCHONS_OWN_KEYS = frozenset(
    {
        *("botName", "concurrency", "defaults", "paths", "recommendedWorkflows"),
        *("streaming", "autoLoad", "path", "remote"),
    }
)


class _Section(Struct, kw_only=True, omit_defaults=True, frozen=True):
    pass


class Preset(_Section, kw_only=True, frozen=True):
    """What a tier or an alias stands for."""

    provider: Text
    model: Text
    # Archon takes any text here, such as its other providers' own levels.
    effort: str | None = None
    thinking: Thinking | None = None


class Assistant(_Section, kw_only=True, frozen=True):
    model: str | None = None
    modelReasoningEffort: Effort | None = None
    webSearchMode: WebSearchMode | None = None
    settingSources: SettingSources | None = None


class _Worktree(_Section, kw_only=True, frozen=True):
    baseBranch: str = ""
    copyFiles: str | tuple[str, ...] = ()
    initSubmodules: bool | None = None


class _Docs(_Section, kw_only=True, frozen=True):
    path: str = ""


class _Commands(_Section, kw_only=True, frozen=True):
    folder: str = ""


class _Container(_Section, kw_only=True, frozen=True):
    enabled: bool | None = None


class Config(_Section, kw_only=True, frozen=True):
    assistant: str = ""
    defaultAssistant: str = ""
    assistants: dict[str, Assistant] = {}
    tiers: dict[str, Preset] = {}
    aliases: dict[str, Preset] = {}
    worktree: _Worktree = _Worktree()
    docs: _Docs = _Docs()
    commands: _Commands = _Commands()
    container: _Container = _Container()
    env: dict[str, str | int | float | bool] = {}
    labels: dict[str, str | int | float | bool] = {}
    notify: tuple[Target, ...] = ()
    search_path: str | tuple[str, ...] = ()
    # What `read_config` found. They travel in a run's copy, which lacks the original files.
    warnings: tuple[str, ...] = ()

    def settings(self) -> ProjectSettings:
        return ProjectSettings(
            base_branch=self.worktree.baseBranch.strip(),
            copy_files=listed(self.worktree.copyFiles),
            init_submodules=self.worktree.initSubmodules is not False,
            notify=tuple(dict.fromkeys(self.notify)),
            docs_dir=self.docs.path.strip() or "docs/",
            labels=_as_text(self.labels),
            env=_as_text(self.env),
        )


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else msgspec.json.encode(value).decode()
        for name, value in values.items()
    }


def listed(entries: str | tuple[str, ...]) -> tuple[str, ...]:
    return (entries,) if isinstance(entries, str) else entries


def read_config(file: str, text: str, first_release: bool = False) -> Config:
    location, problems = Location(file), Problems(first_release)
    raw = _without_nulls(parse_mapping(file, text, problems))
    _report_unknown_keys(raw, Config, location, problems)
    for key, shape in (("worktree", _Worktree), ("docs", _Docs), ("commands", _Commands)):
        _report_unknown_keys(raw.get(key), shape, location.at(key), problems)
    for key in ("tiers", "aliases"):
        for name, preset in _entries(raw.get(key)):
            _report_unknown_keys(preset, Preset, location.at(key, name), problems)
    for index, target in enumerate(raw["notify"] if isinstance(raw.get("notify"), list) else ()):
        _report_unknown_keys(target, Target, location.at("notify", index), problems)
    for name, assistant in _entries(raw.get("assistants")):
        raw["assistants"][name] = _sound_assistant(
            assistant, location.at("assistants", name), problems
        )
    config = convert(raw, Config, location, problems)
    problems.raise_errors({file: text})
    assert config is not None
    warnings = config.warnings + problems.warning_lines({file: text})
    return msgspec.structs.replace(config, warnings=warnings)


def _entries(section: object) -> list[tuple[str, Any]]:
    return list(section.items()) if isinstance(section, dict) else []


def _report_unknown_keys(
    section: object, shape: type[Struct], location: Location, problems: Problems
) -> None:
    known = key_names(shape)
    for key, _ in _entries(section):
        if key not in known and key not in _ARCHONS_OWN_KEYS:
            problems.unknown_key(location, key, known)


def _sound_assistant(raw: object, location: Location, problems: Problems) -> object:
    """Each of Archon's providers has keys and values of its own, so most are passed over."""
    known = key_names(Assistant)
    runs_here = location.path[-1] not in UNSUPPORTED_PROVIDERS
    for key, _ in _entries(raw):
        if key not in known and (suggestion(key, known) or (runs_here and is_guard(key))):
            problems.unknown_key(location, key, known)
    return (
        without_bad_values(raw, Assistant, known, location, problems)
        if isinstance(raw, dict)
        else raw
    )


def _without_nulls(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A section whose keys are all commented out is null."""
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in raw.items()
        if value is not None
    }


def merge_configs(strongest_first: Iterable[Config]) -> Config:
    merged: dict[str, Any] = {}
    for config in strongest_first:
        for key, value in msgspec.to_builtins(config).items():
            if key in ("warnings", "notify"):
                merged[key] = (*merged.get(key, ()), *value)
            elif key == "assistants":
                stronger = merged.setdefault(key, {})
                for name, assistant in value.items():
                    stronger[name] = assistant | stronger.get(name, {})
            elif isinstance(value, dict):
                merged[key] = value | merged.get(key, {})
            else:
                merged.setdefault(key, value)
    return msgspec.convert(merged, Config)
