"""The real command line in a scratch project, and real servers for it to talk to."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tests.support.forks import ForkServer
from tests.support.waiting import PATIENCE_SECONDS, free_port, wait_until

RUNTALLY = [str(Path(sys.executable).with_name("runtally"))]
TOKEN = "a-token-for-tests"


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def expect(self, status):
        assert status in (None, self.status), f"exit {self.status}\n{self.stdout}\n{self.stderr}"
        assert "Traceback" not in self.stderr, self.stderr
        return self


class Process:
    """A command in the background. Its output goes to files, so it never blocks on a pipe."""

    def __init__(self, arguments, directory, env, logs: Path, forks=None):
        self._stdout, self._stderr = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            if forks:
                self.popen = forks.start(arguments, directory, env, self._stdout, self._stderr)
                return
            self.popen = subprocess.Popen(
                arguments,
                cwd=directory,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        """What it has written so far."""
        return self._stderr.read_text(errors="replace")

    @property
    def alive(self):
        return self.popen.poll() is None

    def wait_for(self, text):
        """Block until stderr holds the text."""
        wait_until(lambda: text in self.stderr or not self.alive, what=repr(text))
        assert text in self.stderr, self.stderr

    def send(self, number):
        self.popen.send_signal(number)

    def interrupt(self):
        """Ctrl-C, which a terminal sends to the whole process group."""
        os.killpg(self.popen.pid, signal.SIGINT)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def finish(self, status=0, timeout=2 * PATIENCE_SECONDS):
        """Wait for its end, and check its exit status unless that is None."""
        returned = self.popen.wait(timeout)
        return Finished(returned, self.stdout, self.stderr).expect(status)


class Server:
    """One `runtally serve` on a loopback port, which stays the same when it starts again."""

    def __init__(self, cli, service, arguments, env):
        self._cli, self._env = cli, env
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.arguments = ["serve", service, "--listen", self.address, *arguments]

    def start(self, *more_arguments, env=None, wait=True):
        """A repeated option replaces the earlier one, for this start only."""
        env = {**self._env, **(env or {})}
        self.process = self._cli.spawn(*self.arguments, *more_arguments, env=env)
        return self.wait_until_listening() if wait else self

    def wait_until_listening(self):
        wait_until(self._accepts, what=f"a server at {self.address}")
        return self

    def kill(self):
        self.process.kill()

    def stop(self):
        self.process.send(signal.SIGTERM)
        return self.process.finish()

    def _accepts(self):
        assert self.process.alive, self.process.stderr
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Cli:
    """Use it with `with`, which kills whatever it started. Arguments go through `str`.

    Given a `ForkServer`, it starts commands there when their environment allows.
    """

    def __init__(self, folder: Path, env, forks=None):
        self._forks = forks
        self.project = folder / "project"
        self.env = dict(env)
        self.home = Path(env["RUNTALLY_HOME"])
        self._logs = folder / "logs"
        self._numbers = count(1)
        self._processes = []
        for directory in (self.project, self._logs):
            directory.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        for process in self._processes:
            process.kill()

    def __call__(self, *arguments, status=0, env=None, cwd=None):
        """Run a command to its end. It must exit with `status`, and show no traceback."""
        return self.spawn(*arguments, env=env, cwd=cwd).finish(status)

    def json(self, *arguments, **options):
        return self(*arguments, "--json", **options).json

    def spawn(self, *arguments, env=None, cwd=None, program=RUNTALLY):
        logs = self._logs / str(next(self._numbers))
        command = [*program, *map(str, arguments)]
        env = self.env | (env or {})
        forks = self._forks if program == RUNTALLY and ForkServer.suits(env) else None
        self._processes.append(Process(command, cwd or self.project, env, logs, forks))
        return self._processes[-1]

    def write(self, path, text):
        file = self.project / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text).lstrip("\n"))
        return file

    def workflow(self, name, text):
        """Write a workflow, given the YAML that follows its name."""
        return self.write(
            f".runtally/workflows/{name}.yaml", f"name: {name}\n{textwrap.dedent(text)}"
        )

    def git(self, *arguments, cwd=None):
        return self.spawn(*arguments, cwd=cwd, program=["git"]).finish().stdout.strip()

    def make_repository(self):
        """Make the project a git repository, with everything in it committed on `main`."""
        self.git("init", "--initial-branch=main")
        self.git("config", "user.name", "Test")
        self.git("config", "user.email", "test@example.invalid")
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=Start")

    def server(self, service, *arguments, env=None):
        """A server that is not yet started."""
        return Server(self, service, arguments, {"RUNTALLY_TOKEN": TOKEN, **(env or {})})

    def serve(self, *executor_arguments, db=None, token=TOKEN):
        """Start both services, point later commands at them, and return (accounting, executor)."""
        env = {"RUNTALLY_TOKEN": token}
        database = ["--db", db] if db else []
        accounting = self.server("accounting", *database, env=env).start(wait=False)
        arguments = ["--accounting", accounting.address, *database, *executor_arguments]
        executor = self.server("executor", *arguments, env=env).start()
        accounting.wait_until_listening()
        self.env |= env | {
            "RUNTALLY_ACCOUNTING": accounting.address,
            "RUNTALLY_EXECUTOR": executor.address,
        }
        return accounting, executor
