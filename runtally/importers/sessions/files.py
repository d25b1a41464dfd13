"""Where each agent keeps its logs, and which files make up one session."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from service_kit.environment import variable
from service_kit.home import typed_path

# A session's id or, in older versions, a subagent's. Other programs write .jsonl files too.
_CLAUDE_NAME = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|agent-\w+$", re.IGNORECASE)


class LogFile(Struct, array_like=True, gc=False):
    # Bytes, because a file's name need not be text.
    path: bytes
    size: int = 0
    inode: int = 0
    # The time of any change, which unlike the modification time cannot be set back.
    changed_ns: int = 0


def _claude_session(path: bytes) -> bytes:
    if not path.endswith((b".jsonl", b".jsonl.record")):
        return b""
    return parent_session(path) or _claude_name(path)


def parent_session(path: bytes) -> bytes:
    """The Claude Code session in whose `subagents` folder the file lies. Empty if there is none."""
    return _claude_name(path.rpartition(b"/subagents/")[0])


def _claude_name(path: bytes) -> bytes:
    name = _stem(path)
    return name if _CLAUDE_NAME.match(name) else b""


def _codex_session(path: bytes) -> bytes:
    name = _stem(path) if path.endswith((b".jsonl", b".jsonl.zst")) else b""
    return name if name.startswith(b"rollout-") else b""


def _stem(path: bytes) -> bytes:
    return path.rpartition(b"/")[2].partition(b".jsonl")[0]


@dataclass(frozen=True)
class Agent:
    # As in `runtally import NAME`.
    name: str
    title: str
    # As in `spend --by source`.
    source: str
    home_variable: str
    log_folders: tuple[str, ...]
    # The name that a file shares with the rest of its session. Empty if it is not a log.
    session_of: Callable[[bytes], bytes]

    def default_folder(self) -> Path:
        return typed_path(variable(self.home_variable) or f"~/.{self.name}", self.home_variable)


CLAUDE = Agent(
    "claude", "Claude Code", "claude-code", "CLAUDE_CONFIG_DIR", ("projects",), _claude_session
)
CODEX = Agent(
    "codex", "Codex", "codex", "CODEX_HOME", ("sessions", "archived_sessions"), _codex_session
)
AGENTS = {agent.name: agent for agent in (CLAUDE, CODEX)}


def find_sessions(agent: Agent, folder: Path, problems: list[str]) -> dict[bytes, list[LogFile]]:
    """`folder` is the agent's own, a home that has that in it, or any folder with logs in it."""
    if _log_folders(agent, own := folder / f".{agent.name}"):
        folder = own
    sessions = defaultdict(list)
    for entry in _files_under(_log_folders(agent, folder) or [folder], problems):
        if name := agent.session_of(entry.path):
            # Reading it will report why a file could not be looked at.
            file = LogFile(entry.path, changed_ns=-1)
            with suppress(OSError):
                found = entry.stat()
                file = LogFile(entry.path, found.st_size, found.st_ino, found.st_ctime_ns)
            sessions[name].append(file)
    for files in sessions.values():
        files.sort(key=lambda file: file.path)
    return sessions


def _log_folders(agent: Agent, folder: Path) -> list[Path]:
    return [folder / name for name in agent.log_folders if os.path.isdir(folder / name)]


def _files_under(roots: list[Path], problems: list[str]) -> Iterator[os.DirEntry[bytes]]:
    waiting = list(map(os.fsencode, roots))
    linked = set(map(os.path.realpath, waiting))
    while waiting:
        folder = waiting.pop()
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)
                    elif os.path.isfile(entry) if entry.is_symlink() else entry.is_file():
                        yield entry
                    elif os.path.isdir(entry) and os.path.realpath(entry) not in linked:
                        linked.add(os.path.realpath(entry))
                        waiting.append(entry.path)
        except FileNotFoundError:
            pass
        except OSError as error:
            problems.append(f"cannot list {as_text(folder)}: {error.strerror}")


def as_text(name: bytes) -> str:
    return name.decode(errors="replace")
