"""Ending a Codex turn between two responses, which Codex has no request for.

It reads a message that is added to a running turn once the tools have ended, just before its next
request. If a hook blocks that message, the turn ends there.
"""

import json
import uuid

from msgspec import Struct, field

from executor_service.providers.request import Json


class Brake(Struct, frozen=True):
    """`word` is new for each process, so that no prompt holds it."""

    word: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def program_settings(self) -> tuple[str, ...]:
        hook = f'{{type="command", command={json.dumps(self._command)}}}'
        # Otherwise the message would break off the response in flight.
        return f"hooks.UserPromptSubmit=[{{hooks=[{hook}]}}]", "features.instant_interrupt=false"

    def trust_in(self, hooks: list[Json]) -> Json:
        """The value of `hooks.state` that lets it run. Empty if Codex's config forbids that."""
        ours = (hook for hook in hooks if hook.get("command") == self._command and hook["enabled"])
        return {hook["key"]: {"trusted_hash": hook["currentHash"]} for hook in ours}

    @property
    def _command(self) -> str:
        return f"sh -c 'if grep -qF {self.word}; then echo {self.word} >&2; exit 2; fi'"
