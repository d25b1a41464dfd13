"""The providers, and what can be known about each without importing its SDK."""

import shlex
import shutil
import threading
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol, cast

from msgspec import Struct, field

from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Failed, Stopped
from executor_service.providers.request import Reply, Request
from service_kit.errors import FailedPrecondition, InvalidArgument
from service_kit.extras import install_command

# The SDKs share libraries whose modules import each other, which two threads cannot do at once.
_IMPORT_LOCK = threading.Lock()


class ProviderDriver(Protocol):
    """What a provider's module defines."""

    async def ask(self, request: Request, attempt: Attempt) -> Reply | Failed | Stopped:
        """Make one call. When cancelled, report the last usage and end within a second.

        It may then return a reply that had arrived whole. An agent returns Stopped if it has
        ended between responses because its executor is winding down.
        """

    def find_login(self) -> str | None:
        """Say in a few words which login or key a call would use."""


class Tier(Struct, frozen=True):
    # Empty leaves the choice to the provider.
    model: str
    effort: str = ""
    # The model that the tier first meant, if it has moved on. Fingerprints use this, so that a
    # resume after an upgrade does not pay for a finished node again.
    first_model: str = ""


class Provider(Struct, frozen=True):
    # Also the name of the extra that installs its SDK.
    name: str
    driver_module: str
    sdk_module: str
    # What to do when there is no login. `{program}` stands for its agent program.
    how_to_log_in: str
    # The variables that may hold its key.
    key_variables: tuple[str, ...]
    # The keys of a workflow file that it acts on, besides `model` and `output_format`.
    options: frozenset[str]
    tiers: Mapping[str, Tier] = field(default_factory=dict)
    # It can continue and fork a session.
    has_sessions: bool = False
    # It has no default model.
    needs_model: bool = False
    # The package that bundles its agent program, and the program's path in that.
    bundled_program: tuple[str, str] | None = None

    @property
    def bundled_path(self) -> Path | None:
        """Its agent program, if it has one and that is installed."""
        if self.bundled_program:
            package, path = self.bundled_program
            if (spec := find_spec(package)) and spec.origin:
                return Path(spec.origin).parent / path
        return None

    @property
    def login_hint(self) -> str:
        """The extra does not put the program on PATH, so this may name the bundled one."""
        bundled = None if shutil.which(self.name) else self.bundled_path
        return self.how_to_log_in.format(program=shlex.quote(str(bundled or self.name)))

    def load_driver(self) -> ProviderDriver:
        """A plain API's driver imports its SDK, which takes about a second."""
        return _import_driver(self.driver_module)


# Cached, so that a call whose time limit is running never waits for another provider's SDK.
@cache
def _import_driver(module: str) -> ProviderDriver:
    with _IMPORT_LOCK:
        return cast(ProviderDriver, import_module(module))


# A plain API call has no tools, so it keeps within any tool limit.
_PLAIN_API_OPTIONS = frozenset({"allowed_tools", "denied_tools", "effort", "systemPrompt"})

_REGISTERED = (
    Provider(
        name="claude",
        driver_module="executor_service.providers.claude.driver",
        sdk_module="claude_agent_sdk",
        how_to_log_in="run `{program} auth login`, or set ANTHROPIC_API_KEY",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
        bundled_program=("claude_agent_sdk", "_bundled/claude"),
        options=frozenset(
            {"allowed_tools", "denied_tools", "effort", "thinking", "hooks", "skills", "agents"}
            | {"mcp", "systemPrompt", "fallbackModel", "betas", "sandbox", "settingSources"}
            | {"webSearchMode", "plugins"}
        ),
        tiers={"small": Tier("haiku"), "medium": Tier("sonnet"), "large": Tier("opus")},
        has_sessions=True,
    ),
    Provider(
        name="codex",
        driver_module="executor_service.providers.codex.driver",
        sdk_module="codex_cli_bin",
        how_to_log_in="run `{program} login`, or set OPENAI_API_KEY",
        key_variables=("CODEX_API_KEY", "OPENAI_API_KEY"),
        bundled_program=("codex_cli_bin", "bin/codex"),
        options=frozenset({"effort", "mcp", "systemPrompt", "webSearchMode"}),
        # The model is Codex's own choice, because what a login may use changes.
        tiers={
            "small": Tier("", "minimal", first_model="gpt-5.5"),
            "medium": Tier("", "medium", first_model="gpt-5.5"),
            "large": Tier("", "high", first_model="gpt-5.5"),
        },
        has_sessions=True,
    ),
    Provider(
        name="anthropic",
        driver_module="executor_service.providers.plain.anthropic_api",
        sdk_module="anthropic",
        how_to_log_in="set ANTHROPIC_API_KEY",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        options=_PLAIN_API_OPTIONS | {"thinking", "betas"},
        tiers={
            "small": Tier("claude-haiku-5-5", first_model="claude-haiku-4-5"),
            "medium": Tier("claude-sonnet-5-6", first_model="claude-sonnet-4-6"),
            "large": Tier("claude-opus-5-6", first_model="claude-opus-4-7"),
        },
        needs_model=True,
    ),
    Provider(
        name="openai",
        driver_module="executor_service.providers.plain.openai_api",
        sdk_module="openai",
        how_to_log_in="set OPENAI_API_KEY",
        key_variables=("OPENAI_API_KEY",),
        options=_PLAIN_API_OPTIONS,
        tiers={
            "small": Tier("gpt-6-luna", "low", first_model="gpt-5.5"),
            "medium": Tier("gpt-6.2-sol", "medium", first_model="gpt-5.5"),
            "large": Tier("gpt-6.3-astra", "high", first_model="gpt-5.5"),
        },
        needs_model=True,
    ),
)

PROVIDERS: Mapping[str, Provider] = {provider.name: provider for provider in _REGISTERED}


def get_provider(name: str) -> Provider:
    if name not in PROVIDERS:
        raise InvalidArgument(f"provider {name!r} is not supported; use {', '.join(PROVIDERS)}")
    return PROVIDERS[name]


def check_available(name: str) -> None:
    """Raise FailedPrecondition if the provider's SDK is not installed."""
    if find_spec(get_provider(name).sdk_module) is None:
        raise FailedPrecondition(f"provider {name} is not installed; run `{install_command(name)}`")


def find_login(name: str) -> str | None:
    """Which login or key a call would use, if any. Takes a second or two, and spends nothing."""
    check_available(name)
    return get_provider(name).load_driver().find_login()
