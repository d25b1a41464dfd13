"""Running one program for an attempt, and collecting what it prints."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from executor_service.graph.outcomes import Completed, Failed
from executor_service.processes.capture import OUTPUT_TOO_LARGE, Capture
from executor_service.processes.environment import attempt_environment
from executor_service.processes.trees import end_processes
from executor_service.processes.watchdog import watching_session
from service_kit.errors import FailedPrecondition, ResourceExhausted

if TYPE_CHECKING:
    from executor_service.graph.contexts import Attempt

# Names the descriptor from which a program reads its `Command.handed`.
HANDED_FD_VARIABLE = "RUNTALLY_VALUES_FD"

_ERROR_TAIL_CHARACTERS = 2000
# After the program's exit, how long a child such as `tee` has to pass on the last of its output.
_LINGER_SECONDS = 0.5
_LONGEST_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Command:
    argv: Sequence[str]
    # The whole environment, but for the attempt's mark and usage file.
    environment: Mapping[str, str]
    directory: Path
    # What to say if the program is not installed.
    install_hint: str
    # Both travel in files that have no name, so nothing is left behind.
    handed: bytes = b""
    stdin: bytes = b""


@dataclass(frozen=True, slots=True)
class Finished:
    # Negative if a signal ended it.
    status: int
    stdout: str
    stderr_tail: str

    def outcome(self) -> Completed | Failed:
        if self.status == 0:
            return Completed(self.stdout.removesuffix("\n"))
        # Retries go by the words of an error, so ours must be neutral and leave that to stderr.
        how = f"exit status {self.status}"
        if self.status < 0:
            how = f"ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return Failed(f"{how}: {self.stderr_tail}" if self.stderr_tail else how)


async def run_command(command: Command, attempt: Attempt) -> Finished:
    """Run it in a session of its own. Cancelling this ends its whole tree before it returns."""
    mark = attempt.process_mark
    ended = asyncio.Event()
    stdout = Capture(attempt, on_overflow=ended.set)
    stderr = Capture(attempt, keep_characters=_ERROR_TAIL_CHARACTERS)
    with stdout, stderr:
        process = _spawn(command, attempt, stdout.write_fd, stderr.write_fd)
        stdout.start()
        stderr.start()
        with watching_session(mark, process.pid):
            try:
                await _wait_for_exit(process, ended)
                await Capture.wait_for_ends([stdout, stderr], _LINGER_SECONDS)
                if stdout.overflowed:
                    attempt.mark_short()
                    raise ResourceExhausted(OUTPUT_TOO_LARGE)
            except BaseException:
                await end_processes(mark, [process.pid] if process.returncode is None else [])
                process.poll()
                raise
    if (status := process.wait()) < 0:
        # Like a stop of ours, a signal leaves no time to report what was spent.
        attempt.mark_short()
    return Finished(status, stdout.text(), stderr.text().strip())


def _spawn(command: Command, attempt: Attempt, stdout: int, stderr: int) -> subprocess.Popen[bytes]:
    environment = {**command.environment, **attempt_environment(attempt)}
    with ExitStack() as files:
        stdin = _file_holding(command.stdin, files) if command.stdin else subprocess.DEVNULL
        handed = [_file_holding(command.handed, files)] if command.handed else []
        if handed:
            environment[HANDED_FD_VARIABLE] = str(handed[0])
        attempt.mark_sent()
        try:
            # Nothing here makes Popen give up vfork, as preexec_fn or a change of user would.
            return subprocess.Popen(
                command.argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=command.directory,
                env=environment,
                pass_fds=handed,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            program = command.argv[0]
            if isinstance(error, FileNotFoundError) and error.filename == program:
                message = f"{program} is not on PATH; {command.install_hint}"
                raise FailedPrecondition(message) from None
            raise FailedPrecondition(f"cannot start {program}: {error}") from None


def _file_holding(content: bytes, files: ExitStack) -> int:
    file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file.fileno()


async def _wait_for_exit(process: subprocess.Popen[bytes], ended: asyncio.Event) -> None:
    """Return when the process has exited, or someone else sets `ended`."""
    try:
        exit_fd = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        # macOS, and sandboxes that lack the call.
        delay = 0.001
        while process.poll() is None and not ended.is_set():
            await asyncio.sleep(delay)
            delay = min(delay * 1.5, _LONGEST_POLL_SECONDS)
        return
    loop = asyncio.get_running_loop()
    loop.add_reader(exit_fd, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(exit_fd)
        os.close(exit_fd)
