"""Running git, and the few questions that we ask it."""

import asyncio
import os
import re
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from service_kit.environment import NOT_INHERITED
from service_kit.errors import FailedPrecondition

_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


class GitFailed(FailedPrecondition):
    def __init__(self, arguments: Sequence[str], reason: str, exit_status: int) -> None:
        super().__init__(f"git {arguments[0]} failed: {reason}")
        self.reason = reason
        self.exit_status = exit_status


async def git(
    directory: Path | str,
    *arguments: str,
    config: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
) -> str:
    """`config` holds settings for this command alone, as NAME=VALUE."""
    inherited = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    try:
        process = await asyncio.create_subprocess_exec(
            "git",
            "-C",
            directory,
            *(word for setting in config for word in ("-c", setting)),
            *arguments,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            env={**inherited, "GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", **(env or {})},
            start_new_session=True,
        )
    except FileNotFoundError:
        raise FailedPrecondition("git is not installed, and this run needs it") from None
    try:
        output, complaint = await process.communicate()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        await process.wait()
        raise
    if process.returncode:
        reason = _CREDENTIALS.sub("", complaint.decode(errors="replace").strip())
        raise GitFailed(arguments, reason, process.returncode)
    return os.fsdecode(output).removesuffix("\n")


def find_checkout(directory: Path) -> Path | None:
    """Like git, this passes over a `.git` folder that is no repository."""
    top, below = str(directory), ""
    while top != below:
        mark = f"{top}/.git"
        if os.access(mark, os.F_OK) and (os.path.isfile(f"{mark}/HEAD") or os.path.isfile(mark)):
            return Path(top)
        top, below = os.path.dirname(top), top
    return None


def in_main_checkout(directory: Path) -> Path:
    """The same folder in the repository's main checkout, if `directory` is in a linked worktree.

    Clients ask this for every command, so it reads git's two small files and starts no process.
    """
    if checkout := find_checkout(directory):
        with suppress(OSError):
            link = os.fsdecode((checkout / ".git").read_bytes())
            own = checkout / link.removeprefix("gitdir:").strip()
            common = (own / os.fsdecode((own / "commondir").read_bytes()).strip()).resolve()
            main = common.parent if common.name == ".git" else common
            return main / directory.relative_to(checkout)
    return directory


async def default_branch(checkout: Path) -> str:
    """The remote's default branch, else main or master, else the one checked out; or empty."""
    names = ("refs/remotes/origin/HEAD", "refs/heads/main", "refs/heads/master")
    with suppress(FailedPrecondition):
        listing = await git(checkout, "for-each-ref", "--format=%(refname) %(symref)", *names)
        found = {
            name: target for name, _, target in (r.partition(" ") for r in listing.split("\n"))
        }
        for name in names:
            if name in found:
                return re.sub("^refs/(remotes/origin|heads)/", "", found[name] or name)
        return await git(checkout, "symbolic-ref", "--short", "HEAD")
    return ""


async def find_commit(checkout: Path, *names: str) -> str | None:
    """The commit of the first name that exists."""
    for name in names:
        with suppress(FailedPrecondition):
            return await git(
                checkout, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"
            )
    return None


async def has_commits(checkout: Path, tip: str, *, beyond: Sequence[str]) -> bool:
    """Whether `tip` has a commit that none of `beyond` has. Names that do not exist have none."""
    listing = ("rev-list", "--max-count=1", "--ignore-missing", tip, "--not", *beyond, "--")
    return bool(await git(checkout, *listing))


async def current_branch(checkout: Path) -> str:
    """Empty if HEAD is detached."""
    return await git(checkout, "branch", "--show-current")
