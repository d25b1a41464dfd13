"""A throwaway PostgreSQL server, for the tests, the benchmark and the chaos run."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.support.waiting import free_port, wait_until


def find_postgres():
    """The folder of the server's programs, or None. Debian keeps them off PATH."""
    on_path = shutil.which("initdb")
    if on_path:
        return Path(on_path).resolve().parent
    found = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(found, key=lambda path: float(path.parts[-3]), default=None)
    return newest and newest.parent


class Postgres:
    """`with Postgres() as server: server.create_database()`.

    `durable=False` skips fsync, which only a power cut could show. Benchmarks keep it on.
    """

    def __init__(self, *, durable=True, host="127.0.0.1", password=None):
        self.programs = find_postgres()
        self.host, self.port = host, free_port()
        self._durable = durable
        self._process = None
        self._folder = Path(tempfile.mkdtemp(prefix="runtally-postgres-"))
        self._as_owner = {"cwd": self._folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            owner = pwd.getpwnam("nobody")
            os.chown(self._folder, owner.pw_uid, owner.pw_gid)
            self._as_owner |= {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": []}
        self._password = password or uuid.uuid4().hex

    def __enter__(self):
        password_file = self._folder / "password"
        password_file.write_text(self._password)
        password_file.chmod(0o644)
        command = [self.programs / "initdb", "-D", "data", "-U", "runtally", "--no-sync"]
        command += ["--auth=password", "--pwfile=password", "--encoding=UTF8", "--locale=C"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as_owner)
        (self._folder / "data" / "pg_hba.conf").write_text("host all all samenet password\n")
        self.start()
        return self

    def __exit__(self, *_error):
        self.stop(crash=True)
        shutil.rmtree(self._folder)

    def url(self, database="postgres"):
        return f"postgresql://runtally:{self._password}@{self.host}:{self.port}/{database}"

    def start(self):
        settings = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            "fsync": "on" if self._durable else "off",
        }
        command = [self.programs / "postgres", "-D", "data"]
        command += [f"--{name}={value}" for name, value in settings.items()]
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_owner)
        wait_until(self._accepts_connections, what="PostgreSQL to start")

    def stop(self, *, crash=False):
        """Cut all connections and stop. After a `crash` the next start replays the log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait()
            self._process = None

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def create_database(self):
        """The URL of a new, empty database."""
        name = f"db_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def _accepts_connections(self):
        import psycopg

        if self._process.poll() is not None:
            raise RuntimeError(f"PostgreSQL stopped:\n{(self._folder / 'log').read_text()}")
        try:
            self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True
