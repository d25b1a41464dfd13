"""Running one program for an attempt, and collecting what it prints."""

from __future__ import annotations

import asyncio
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from executor_service.graph.outcomes import Completed, Failed
from executor_service.processes import USAGE_FILE_VARIABLE
from executor_service.processes.capture import OUTPUT_TOO_LARGE, Capture
from executor_service.processes.environment import attempt_environment
from executor_service.processes.programs import may_start, program_count, take_turn
from executor_service.processes.threads import FILE_THREADS
from executor_service.processes.trees import end_processes
from executor_service.processes.usage_watch import expect_reports
from executor_service.processes.watchdog import watching_session
from service_kit.errors import FailedPrecondition, ResourceExhausted

if TYPE_CHECKING:
    from executor_service.graph.model import Attempt

# Names the descriptor from which a program reads its `Command.handed`.
HANDED_FD_VARIABLE = "RUNTALLY_VALUES_FD"

_ERROR_TAIL_CHARACTERS = 2000
# After the program's exit, how long a child such as `tee` has to pass on the last of its output.
_LINGER_SECONDS = 0.5
_LONGEST_POLL_SECONDS = 0.05
# Further programs are polled, which needs no descriptor.
_MOST_EXIT_DESCRIPTORS = 32
# A shell exits with 128 plus the number of the signal that ended its last command, and
# `timeout` with 124 if it has sent one.
_SIGNAL_STATUSES = (124, *range(129, 129 + signal.NSIG))
# What bash prints when a signal ends any other command.
_KILL_NOTICE = re.compile(r"line \d+: +\d+ (Killed|Aborted|Segmentation fault)|^Terminated", re.M)


class Command(Struct, frozen=True):
    argv: Sequence[str]
    # The whole environment, but for the attempt's mark and usage file.
    environment: Mapping[str, str]
    directory: Path
    # What to say if the program is not installed.
    install_hint: str
    # Both travel in files that have no name, so nothing is left behind.
    handed: bytes = b""
    stdin: bytes = b""


class Finished(Struct, frozen=True):
    # Negative if a signal ended it.
    status: int
    stdout: str
    stderr_tail: str

    def shows_a_kill(self) -> bool:
        """A signal ended the program, or one of its children."""
        by_status = self.status < 0 or self.status in _SIGNAL_STATUSES
        return by_status or bool(_KILL_NOTICE.search(self.stderr_tail))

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
    async with take_turn(attempt.process_mark) as program:
        program.process = await _start(command, attempt)
        finished = await _collect(program.process, attempt)
    # Like a stop of ours, a signal leaves no time to report what was spent.
    if finished.shows_a_kill():
        attempt.mark_short()
    return finished


async def _start(command: Command, attempt: Attempt) -> subprocess.Popen[bytes]:
    # On a thread, since its usage file and directory may be on a slow volume.
    spawning = FILE_THREADS.submit(_spawn, command, attempt)
    try:
        return await asyncio.wrap_future(spawning)
    except asyncio.CancelledError:
        spawning.add_done_callback(_kill_unwanted)
        raise


def _kill_unwanted(spawned: Future[subprocess.Popen[bytes]]) -> None:
    if not (spawned.cancelled() or spawned.exception()):
        with spawned.result() as process, suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


async def _collect(process: subprocess.Popen[bytes], attempt: Attempt) -> Finished:
    assert process.stdout and process.stderr
    mark, ended = attempt.process_mark, asyncio.Event()
    stdout = Capture(process.stdout, attempt, on_overflow=ended.set)
    stderr = Capture(process.stderr, attempt, keep_characters=_ERROR_TAIL_CHARACTERS)
    with stdout, stderr, watching_session(mark, process.pid):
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
    return Finished(process.wait(), stdout.text(), stderr.text().strip())


def _spawn(command: Command, attempt: Attempt) -> subprocess.Popen[bytes]:
    environment = {**command.environment, **attempt_environment(attempt)}
    code = (*map(os.fsencode, command.argv), command.handed, command.stdin)
    if any(USAGE_FILE_VARIABLE.encode() in part for part in code):
        expect_reports(attempt.usage_file)
    with ExitStack() as files:
        stdin = _file_holding(command.stdin, files) if command.stdin else subprocess.DEVNULL
        handed = [_file_holding(command.handed, files)] if command.handed else []
        if handed:
            environment[HANDED_FD_VARIABLE] = str(handed[0])
        may_start.wait()
        attempt.mark_sent()
        try:
            # Nothing here makes Popen give up vfork, as preexec_fn or a change of user would.
            return subprocess.Popen(
                command.argv,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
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
    exit_fd = None
    if process.returncode is None and program_count() <= _MOST_EXIT_DESCRIPTORS:
        with suppress(AttributeError, OSError):  # macOS, and sandboxes that lack the call.
            exit_fd = os.pidfd_open(process.pid)
    if exit_fd is None:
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
