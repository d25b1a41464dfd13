"""A node's hooks. Claude Code passes over one that it cannot use, so they are checked on load."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from executor_service.nodes.kind import Site
from executor_service.nodes.model_keys import HookKeys
from executor_service.providers import HOOK_EVENTS, Hook

_RESPONSE_KEYS = (
    *("hookSpecificOutput", "decision", "reason", "continue", "stopReason"),
    *("systemMessage", "suppressOutput"),
)
_DECISIONS = {
    "decision": ("approve", "block"),
    "permissionDecision": ("allow", "deny", "ask", "defer"),
}


def checked_hooks(
    by_event: Mapping[str, tuple[HookKeys, ...]], site: Site
) -> dict[str, tuple[Hook, ...]]:
    for event, hooks in by_event.items():
        if event not in HOOK_EVENTS:
            site.refuse_ignored(
                f"`{event}` is not a hook event that a node can answer; "
                f"use {', '.join(HOOK_EVENTS)}, or put the hook in .claude/settings.json"
            )
        for hook in hooks:
            for fault in _faults(event, hook):
                site.refuse_ignored(fault)
    return {
        event: tuple(Hook(_with_event(event, h.response), h.matcher, h.timeout) for h in hooks)
        for event, hooks in by_event.items()
    }


def _faults(event: str, hook: HookKeys) -> Iterator[str]:
    try:
        # Claude Code takes a lone `*` for every tool.
        re.compile("" if hook.matcher == "*" else hook.matcher)
    except re.error as error:
        yield f"the hook matcher `{hook.matcher}` is not a regular expression: {error}"
    for key in hook.response:
        if key not in _RESPONSE_KEYS:
            yield f"a hook's `response` cannot have `{key}`; use {', '.join(_RESPONSE_KEYS)}"
    specific = hook.response.get("hookSpecificOutput", {})
    if not isinstance(specific, Mapping) or specific.get("hookEventName", event) != event:
        yield f"`hookSpecificOutput` must be a map with `hookEventName: {event}`"
        return
    for key, value in (*hook.response.items(), *specific.items()):
        if key in _DECISIONS and value not in _DECISIONS[key]:
            yield f"a hook's `{key}` must be one of {', '.join(_DECISIONS[key])}"


def _with_event(event: str, response: dict[str, Any]) -> dict[str, Any]:
    """Claude Code needs the event's name in the response, where it is easily left out."""
    if isinstance(specific := response.get("hookSpecificOutput"), Mapping):
        return response | {"hookSpecificOutput": {"hookEventName": event, **specific}}
    return response
