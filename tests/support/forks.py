"""Starts `runtally` commands as forks of a process that has already imported what they need.

Imports are most of what a short command costs. A fork is a process like any other, with its own
session, environment, files and exit status. But it shares its parent's hash seed, has modules that
it did not ask for, and `ps` shows its parent's arguments and environment. A test for which that
matters is marked `installed_command`.
"""

import atexit
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from pkgutil import iter_modules

from service_kit.grpc_setup import use_grpc_settings

# Each with all the modules directly in it.
_IMPORTED = (
    "accounting_service.prices",
    "executor_service.nodes",
    "executor_service.providers.claude",
    "executor_service.providers.codex",
    "executor_service.providers.plain",
    "executor_service.workflows",
    "genai_prices.data",
    "psycopg.errors",
    "runtally.cli",
    "runtally.embedded",
    "sqlalchemy.dialects.postgresql.psycopg",
    "sqlalchemy.dialects.sqlite.pysqlite",
)
# Variables that start like these are read before or during the imports.
_READ_EARLY = ("GRPC_", "LANG", "LC_", "LD_", "PYTHON", "RUNTALLY_CRASH_AT", "TMPDIR", "TZ")
_ENVIRONMENT = {"LANG": "C.UTF-8"}


class ForkServer:
    """Use it with `with`. Its process ends when this one does."""

    def __enter__(self):
        self._connection, far_end = Pipe()
        self._lock = threading.Lock()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(far_end.fileno())],
                env=_ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
        return self

    def __exit__(self, *_error):
        self._connection.close()
        self._process.kill()
        self._process.wait()

    @staticmethod
    def suits(env):
        return {name: env[name] for name in env if name.startswith(_READ_EARLY)} == _ENVIRONMENT

    def start(self, arguments, directory, env, stdout: Path, stderr: Path):
        env = {name: os.fspath(value) for name, value in env.items()}
        return Fork(self, self.ask("start", (arguments, directory, env, stdout, stderr)))

    def ask(self, verb, subject):
        with self._lock:
            self._connection.send((verb, subject))
            return self._connection.recv()


class Fork:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, server, pid):
        self._server, self.pid, self.returncode = server, pid, None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask("poll", self.pid)
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(connection):
    """Answer requests. This returns only in a fork, with what that fork is to run."""
    with connection, suppress(EOFError):
        while True:
            verb, subject = connection.recv()
            if verb == "poll":
                ended, status = os.waitpid(subject, os.WNOHANG)
                connection.send(os.waitstatus_to_exitcode(status) if ended else None)
            elif not os.fork():
                # The fork answers, so that nobody signals its group before it has one.
                os.setsid()
                connection.send(os.getpid())
                return subject
    sys.exit()


def _become(arguments, directory, env, stdout, stderr):
    for number, path in ((1, stdout), (2, stderr)):
        with path.open("w") as file:
            os.dup2(file.fileno(), number)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = arguments
    try:
        import_module("runtally.cli").main()
    except SystemExit as ending:
        _exit(ending.code)


def _exit(status):
    """An ordinary exit, but for freeing each module, which would copy all the shared memory."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    gc.disable()
    use_grpc_settings()
    for name in _IMPORTED:
        for inner in iter_modules(getattr(import_module(name), "__path__", [])):
            import_module(f"{name}.{inner.name}")
    gc.freeze()
    _become(*_serve(Connection(int(sys.argv[1]))))
