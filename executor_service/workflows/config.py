"""config.yaml: the keys that we act on. Archon's file holds many more, which are passed over."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from executor_service.graph.model import ProjectSettings
from executor_service.nodes.keys import Text
from executor_service.nodes.model_keys import Effort, SettingSources, Thinking, WebSearchMode
from executor_service.workflows.problems import Place, Problems
from executor_service.workflows.shapes import convert, parse_mapping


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
    copyFiles: tuple[str, ...] = ()


class _Docs(_Section, kw_only=True, frozen=True):
    path: str = ""


class _Commands(_Section, kw_only=True, frozen=True):
    folder: str = ""


class Config(_Section, kw_only=True, frozen=True):
    assistant: str = ""
    defaultAssistant: str = ""
    assistants: dict[str, Assistant] = {}
    tiers: dict[str, Preset] = {}
    aliases: dict[str, Preset] = {}
    worktree: _Worktree = _Worktree()
    docs: _Docs = _Docs()
    commands: _Commands = _Commands()
    env: dict[str, str | int | float | bool] = {}
    search_path: str | tuple[str, ...] = ()

    def settings(self) -> ProjectSettings:
        return ProjectSettings(
            base_branch=self.worktree.baseBranch.strip(),
            copy_files=self.worktree.copyFiles,
            docs_dir=self.docs.path or "docs/",
            env={
                name: value if isinstance(value, str) else msgspec.json.encode(value).decode()
                for name, value in self.env.items()
            },
        )


def read_config(file: str, text: str) -> Config:
    problems = Problems()
    config = convert(_without_nulls(parse_mapping(file, text)), Config, Place(file), problems)
    problems.raise_errors({file: text})
    assert config is not None
    return config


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
            if key == "assistants":
                stronger = merged.setdefault(key, {})
                for name, assistant in value.items():
                    stronger[name] = assistant | stronger.get(name, {})
            elif isinstance(value, dict):
                merged[key] = value | merged.get(key, {})
            else:
                merged.setdefault(key, value)
    return msgspec.convert(merged, Config)
