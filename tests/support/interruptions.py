"""An agent's job of several responses, and each way to interrupt it through the command line."""

import json
import signal
from pathlib import Path

import psutil

from tests.support.calls import MODELS, directive, processes_with
from tests.support.models import scrubbed_environment
from tests.support.waiting import wait_until

# Each response is 100/20, which costs this many dollars.
_PRICES = {"claude": 0.0006, "codex": 0.0011}
# Claude Code takes a limit for a subscription's only under such a login.
SUBSCRIPTION = {"ANTHROPIC_API_KEY": "", "CLAUDE_CODE_OAUTH_TOKEN": "dummy"}


class Job:
    """Each response but the last makes one edit. `step` is the one that is interrupted."""

    def __init__(self, cli, models, provider, responses=20, *, fresh=False):
        self.cli, self.models, self.provider, self.responses = cli, models, provider, responses
        self._how = ["--fresh"] if fresh else []

    @property
    def billed(self):
        return sum(request["status"] == 200 for request in self.models.requests())

    @property
    def edits(self):
        files = self.cli.home.glob("runs/*/artifacts/edits")
        return sum(len(path.read_text().split()) for path in files)

    @property
    def whole_output(self):
        return "\n\n".join([*(f"step {n}" for n in range(1, self.responses)), "ok"])

    def write(self, keys=None, **script):
        script = {"tools": self.responses - 1, "run": "echo x >> $ARTIFACTS_DIR/edits", **script}
        node = {"id": "job", "provider": self.provider, "model": MODELS[self.provider]}
        node |= {"prompt": directive(tag="job", **script), **(keys or {})}
        self.cli.workflow("job", f"nodes: {json.dumps([node])}")
        self.cli.make_repository()

    def start(self, *options):
        return self.cli.spawn("run", "job", "--json", *options)

    def resume(self, *options):
        return self.cli.spawn("resume", "last", "--json", *self._how, *options)

    def wait_for_hang(self, step):
        def hangs():
            return any(r["step"] == step for r in self.models.in_state("hanging"))

        wait_until(hangs, what=f"response {step}")

    def wait_until_stored(self):
        """The stand-in counts a figure as reported once it is written, before anyone reads it."""

        def stored():
            usage = self.cli.json("show", "last")["usage"]
            return usage and (usage["input_tokens"], usage["output_tokens"])

        wait_until(lambda: stored() == self.models.reported(), what="the usage so far")

    def uninterrupted(self):
        self.write()
        return self.start().finish().json

    def signalled(self, number, *steps):
        """Each of these responses is in flight when the command gets the signal."""
        self.write(hang_once=",".join(map(str, steps)))
        process = self.start()
        for step in steps:
            self.wait_for_hang(step)
            self.wait_until_stored()
            if number == signal.SIGINT:
                process.interrupt()
            else:
                process.send(number)
            process.finish(None)
            process = self.resume()
        return process.finish().json

    def ctrl_c(self, *steps):
        return self.signalled(signal.SIGINT, *steps)

    def closed_terminal(self, step):
        return self.signalled(signal.SIGHUP, step)

    def sigterm(self, step):
        return self.signalled(signal.SIGTERM, step)

    def kill_9(self, step):
        return self.signalled(signal.SIGKILL, step)

    def retry(self, step):
        """The agent's program dies."""
        delay_ms = 60_000 if self._how else 1000
        self.write({"retry": {"max_attempts": 1, "delay_ms": delay_ms}}, hang_once=str(step))
        process = self.start()
        self.wait_for_hang(step)
        self.wait_until_stored()
        agents = set(processes_with("WORKFLOW_ID", self.cli.json("show", "last")["run_id"]))
        for child in agents.intersection(psutil.Process(process.popen.pid).children()):
            child.kill()
        return self._finish_or_restart(process, "trying again in 60 s")

    def quota(self, step):
        self.cli.env |= SUBSCRIPTION
        self.write(limit_s=5, fail_at=step)
        return self._finish_or_restart(self.start(), "usage limit reached")

    def raised_budget(self, step):
        """The limit is reached as that response ends. Real ones take longer than a check does."""
        self.write(delay_ms=300)
        self.start("--max-cost", f"{(step - 0.1) * _PRICES[self.provider]:.5f}").finish(None)
        assert self.billed < self.responses
        return self.resume("--max-cost", 10).finish().json

    def timeout(self, step):
        self.write({"idle_timeout": 15_000}, hang_once=str(step))
        self.start().finish(1)
        return self.resume().finish().json

    def takeover(self, step):
        self.write(hang_once=str(step))
        executor = self.serve()
        self.start("--detach", "--empty").finish()
        self.wait_for_hang(step)
        self.wait_until_stored()
        executor.kill()
        self.replace(executor)
        wait_until(lambda: self.cli.json("show", "last")["status"] == "paused")
        return self.resume().finish().json

    def rollout(self, step):
        """The executor gets SIGTERM as that response is awaited, and has time to wind down."""
        self.write(delay_ms=300)
        executor = self.serve()
        self.start("--detach", "--empty").finish()
        wait_until(lambda: len(self.models.requests()) >= step)
        executor.stop()
        assert self.billed < self.responses
        self.replace(executor)
        return self.completed()

    def serve(self):
        return self.cli.serve("--lease-seconds", 5)[1]

    def replace(self, executor):
        """Start it again as on another machine, where only the data directory is the same."""
        folder = Path(self.cli.env["HOME"]).with_name(f"other-{executor.process.popen.pid}")
        executor.start(env={"HOME": scrubbed_environment(folder, self.models.url)["HOME"]})

    def completed(self):
        def ended():
            run = self.cli.json("show", "last")
            return run["status"] in ("completed", "failed") and run

        return wait_until(ended, what="the run's end")

    def _finish_or_restart(self, process, sign_of_waiting):
        if self._how:
            process.wait_for(sign_of_waiting)
            process.interrupt()
            process.finish(None)
            process = self.resume()
        return process.finish().json
