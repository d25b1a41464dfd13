"""Running git, and the few questions that we ask it."""

import asyncio
import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from service_kit.errors import FailedPrecondition

_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


async def git(directory: Path | str, *arguments: str) -> str:
    try:
        process = await asyncio.create_subprocess_exec(
            "git",
            "-C",
            directory,
            *arguments,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            env={**os.environ, "GIT_TERMINAL_PROMPT": "0"},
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
        raise FailedPrecondition(f"git {arguments[0]} failed: {reason}")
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
