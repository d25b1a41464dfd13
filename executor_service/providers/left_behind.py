"""Reading the session of an attempt whose executor was lost."""

from contextlib import suppress
from pathlib import Path

import msgspec

from executor_service.providers.claude.history import ClaudeBookmark
from executor_service.providers.codex.history import CodexBookmark
from executor_service.providers.session_keeping import TRAIL_FILE, Trail
from executor_service.providers.shared_sessions import SharedSession
from runtally_api.accounting.v1.events_pb2 import Usage


def read_left_behind(scratch: Path) -> tuple[str, list[Usage]]:
    """The attempt's session id, and the finished responses in that session. This blocks.

    They have the ids under which the attempt reported them, if it did, so each counts once.
    """
    with suppress(OSError, msgspec.DecodeError):
        trail = msgspec.json.decode(
            (scratch / TRAIL_FILE).read_bytes(), type=Trail[ClaudeBookmark | CodexBookmark]
        )
        home = Path(trail.home)
        if trail.shared_dir:
            copy = SharedSession(Path(trail.shared_dir), trail.bookmark.session_id)
            copy.catch_up(home)
            home = copy.files
        return trail.bookmark.session_id, trail.bookmark.responses(home)
    return "", []
