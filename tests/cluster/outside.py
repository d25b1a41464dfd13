"""What a cluster's pods reach outside it: the model APIs and a git host."""

import subprocess
import threading
from contextlib import contextmanager

from tests.support.manifests import output
from tests.tools.model_server import Handler, Server

# The address of the cluster's own machine, as its pods see it.
HOST = "10.244.0.1"


class _HoldingHandler(Handler):
    def client_left(self, seconds):
        """The stand-in waits here after it has billed a request, and before it answers."""
        its_round = self.server.round
        while self.server.holds and self.server.round == its_round:
            if super().client_left(0.2):
                return True
        return super().client_left(seconds)


class HoldingModels(Server):
    """While `holds` is set, a response stays in flight until `round` changes."""

    holds, round = False, 0

    def __enter__(self):
        self.RequestHandlerClass = _HoldingHandler
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_error):
        self.shutdown()
        self.server_close()

    def in_flight(self):
        """The tags that have a response in flight."""
        return {request["tag"] for request in self.bill()["requests"] if request["state"] == "open"}


@contextmanager
def git_host(folder):
    """Serves the repository in `folder`, with one file, and takes pushes. Gives its URL."""
    output("git", "init", "--initial-branch=main", folder)
    (folder / "notes").write_text("start\n")
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    output(*git, "add", "notes")
    output(*git, "commit", "--message=start")
    options = [f"--listen={HOST}", f"--base-path={folder.parent}", "--enable=receive-pack"]
    with subprocess.Popen(["git", "daemon", "--export-all", "--reuseaddr", *options]) as daemon:
        try:
            yield f"git://{HOST}/{folder.name}"
        finally:
            daemon.terminate()
