"""The ids of agents' sessions.

Calls that follow on from each other can share a session. The first has the session's id, and the
later ones that id with `#2`, `#3` and so on, so that each names the conversation up to its own end.
"""

import re

_CALL_NUMBER = re.compile(r"(?<=[0-9a-f]{12})#(\d+)$")


def whole_session(session_id: str) -> str:
    """The id that the agent itself knows."""
    return _CALL_NUMBER.sub("", session_id)


def next_in_session(session_id: str) -> str:
    numbered = _CALL_NUMBER.search(session_id)
    return f"{whole_session(session_id)}#{int(numbered[1]) + 1 if numbered else 2}"
