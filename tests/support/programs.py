"""Outside programs that some tests need."""

import json
import shutil
import subprocess

import pytest


def require_program(name):
    """The program's path. Without it the test is skipped, which in CI is a failure."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


class Grpcurl:
    def __init__(self):
        self.path = require_program("grpcurl")

    def __call__(self, *arguments, stdin=""):
        """Run it with exactly these arguments, and return the finished process."""
        command = [self.path, *map(str, arguments)]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=60)

    def call(self, address, method, *requests, token=""):
        """Send the requests (dicts or JSON text) in plaintext, and return the list of responses."""
        flags = ["-plaintext", "-emit-defaults", "-d", "@"]
        flags += ["-H", f"authorization: Bearer {token}"] if token else []
        lines = [one if isinstance(one, str) else json.dumps(one) for one in requests]
        done = self(*flags, address, method, stdin="\n".join(lines))
        assert done.returncode == 0, done.stderr
        # Each response is indented JSON, so only its own braces start a line.
        return json.loads("[" + done.stdout.replace("}\n{", "},{") + "]")
