"""Removing what the agent programs have stored of runtally's sessions."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from executor_service.providers.registry import get_provider
from executor_service.providers.session_files import SessionFile
from executor_service.providers.shared_sessions import SharedSession

HOME_VARIABLES = {"claude": "CLAUDE_CONFIG_DIR", "codex": "CODEX_HOME"}
# These mark a session as run from Python, and not by a person.
CLAUDE_ENTRYPOINT = "sdk-py"
CODEX_ORIGINATOR = "codex_python_sdk"

_SESSION_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# The folders in which Claude Code keeps one folder for each session.
_CLAUDE_FOLDERS = ("file-history", "image-cache", "session-env", "tasks")
_CODEX_DELETE_SECONDS = 30


def agent_home(provider: str, environment: Mapping[str, str]) -> Path:
    """Where the program keeps its login and its sessions."""
    default = Path(environment.get("HOME") or Path.home(), f".{provider}")
    return Path(environment.get(HOME_VARIABLES[provider]) or default)


def remove_sessions(
    session_ids: Iterable[str], env: Mapping[str, str] | None = None, shared_dir: Path | None = None
) -> int:
    """Remove these sessions, with their subagents', and return the bytes of transcript freed.

    `env` is what the run added to the environment. Unknown ids are passed over. So are a session
    that a person began, a Claude session that a person went on with, and a Codex session whose
    history another session still needs. `shared_dir` holds the copies for other executors, and
    tells of their homes, which are tidied too if they are within reach. This blocks.
    """
    ids = set(filter(_SESSION_ID.fullmatch, session_ids))
    if not ids:
        return 0
    environment = {**os.environ, **(env or {})}
    copies = [SharedSession(shared_dir, session_id) for session_id in ids] if shared_dir else []
    homes = {agent_home(provider, environment) for provider in HOME_VARIABLES}
    freed = 0
    for home in homes.union(*(copy.homes() for copy in copies)):
        freed += _remove_claude_sessions(ids, home, environment)
        freed += _remove_codex_sessions(ids, home, environment)
    if shared_dir:
        remove_copies(ids, shared_dir)
    return freed


def remove_copies(session_ids: Iterable[str], shared_dir: Path) -> None:
    """Only the copies for other executors. Nothing in them is read or followed."""
    for session_id in filter(_SESSION_ID.fullmatch, session_ids):
        with suppress(FileNotFoundError):
            shutil.rmtree(SharedSession(shared_dir, session_id).folder)


def _remove_claude_sessions(ids: set[str], home: Path, environment: Mapping[str, str]) -> int:
    temporary = environment.get("CLAUDE_CODE_TMPDIR") or environment.get("TMPDIR") or "/tmp"
    freed = 0
    for transcript in [path for path in home.glob("projects/*/*.jsonl") if path.stem in ids]:
        entrypoints = {line.get("entrypoint") for line in SessionFile(str(transcript)).new_lines()}
        if entrypoints - {None, CLAUDE_ENTRYPOINT}:
            continue
        subagents = transcript.with_suffix("")
        freed += sum(map(_size, [transcript, *subagents.rglob("*.jsonl")]))
        outputs = Path(temporary, f"claude-{os.getuid()}", transcript.parent.name, transcript.stem)
        for folder in (subagents, outputs, *(home / n / transcript.stem for n in _CLAUDE_FOLDERS)):
            shutil.rmtree(folder, ignore_errors=True)
        transcript.unlink(missing_ok=True)
    return freed


def _remove_codex_sessions(ids: set[str], home: Path, environment: Mapping[str, str]) -> int:
    """Codex has to do it, because it also keeps each conversation in its databases."""
    rollouts = {path.stem[-36:]: path for path in home.glob("sessions/*/*/*/rollout-*.jsonl")}
    program = get_provider("codex").bundled_path
    freed = 0
    # Ids grow with time, so a fork goes before the session whose history it needs.
    for session_id in sorted(ids & rollouts.keys(), reverse=True):
        rollout = rollouts[session_id]
        heading = next(SessionFile(str(rollout)).new_lines(), {})
        if program is None or heading.get("payload", {}).get("originator") != CODEX_ORIGINATOR:
            continue
        size = _size(rollout)
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [str(program), "delete", "--force", "--disable=daemon_auto_start", session_id],
                env={**environment, "CODEX_HOME": str(home)},
                cwd=home,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_CODEX_DELETE_SECONDS,
                check=False,
            )
        freed += size - _size(rollout)
    return freed


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except FileNotFoundError:
        return 0
