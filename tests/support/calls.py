"""Calling a provider without the engine, and seeing what it reported and what it sent."""

import asyncio
import json
import math
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from executor_service.providers import AgentOptions, Request, call
from tests.support.waiting import eventually

MODELS = {
    "claude": "claude-sonnet-4-6",
    "codex": "gpt-5.5",
    "anthropic": "claude-sonnet-4-6",
    "openai": "gpt-5.5",
}
AGENTS = ["claude", "codex"]
PLAIN_APIS = ["anthropic", "openai"]


def directive(**keys):
    """A prompt that scripts the model server. Each response is 100/20 unless it says otherwise."""
    keys = {"in": 100, "out": 20, **keys}
    return "[[model " + " ".join(f"{key}={json.dumps(value)}" for key, value in keys.items()) + "]]"


def processes_with(variable, value):
    found = psutil.process_iter(["environ"])
    return [p for p in found if (p.info["environ"] or {}).get(variable) == value]


class RecordedAttempt:
    """An Attempt that keeps what it is told."""

    stopped = is_winding_down = between_responses = False

    def __init__(self):
        self.process_mark = {"RUNTALLY_MARK_TEST": uuid.uuid4().hex}
        self.scratch_dir = Path(tempfile.gettempdir(), f"runtally-{uuid.uuid4().hex}")
        self.sent = self.short = False
        self.responses = {}
        self.session_id = self.transcript = ""
        self.activities = []
        self.outcome = None

    def mark_sent(self):
        self.sent = True

    def report(self, usage):
        assert self.sent and usage.response_id
        self.responses[usage.response_id] = usage

    def mark_short(self):
        self.short = True

    def mark_between_responses(self):
        self.between_responses = True

    def set_session(self, session_id):
        self.session_id = session_id

    def progress(self, activity=""):
        self.activities.append(activity)

    def log(self, text):
        self.transcript += text

    def total(self, leg):
        return sum(getattr(usage, leg) for usage in self._valid_responses())

    @property
    def tokens(self):
        return self.total("input_tokens"), self.total("output_tokens")

    @property
    def exact(self):
        whole = [usage for usage in self._valid_responses() if not usage.partial]
        return not self.short and len(whole) == len(self.responses)

    def processes(self):
        ((variable, value),) = self.process_mark.items()
        return processes_with(variable, value)

    def _valid_responses(self):
        return [
            usage
            for usage in self.responses.values()
            if all(
                usage.HasField(leg) and 0 <= getattr(usage, leg) < math.inf
                for leg in ("input_tokens", "output_tokens")
            )
        ]


class Caller:
    def __init__(self, directory):
        self.directory = directory

    async def __call__(self, provider, prompt, **fields):
        attempt = RecordedAttempt()
        attempt.outcome = await call(provider, self._request(provider, prompt, fields), attempt)
        assert attempt.processes() == []
        return attempt

    async def stop(self, provider, prompt, when, **fields):
        """Cancel the call once `when(attempt)` holds."""
        attempt, task = await self._start(provider, prompt, when, fields)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await eventually(lambda: not attempt.processes(), timeout=20)
        return attempt

    async def crash(self, provider, prompt, when, **fields):
        """Kill the agent's program once `when(attempt)` holds."""
        attempt, task = await self._start(provider, prompt, when, fields)
        for child in set(psutil.Process().children()) & set(attempt.processes()):
            child.kill()
        attempt.outcome = await task
        return attempt

    async def wind_down(self, provider, prompt, when, **fields):
        """Tell the call that its executor is shutting down, once `when(attempt)` holds."""
        attempt, task = await self._start(provider, prompt, when, fields)
        attempt.is_winding_down = True
        attempt.outcome = await task
        return attempt

    @staticmethod
    def session_files(attempt):
        return list(Path.home().rglob(f"*{attempt.session_id}.jsonl"))

    async def _start(self, provider, prompt, when, fields):
        attempt = RecordedAttempt()
        task = asyncio.create_task(call(provider, self._request(provider, prompt, fields), attempt))
        await eventually(lambda: task.done() or when(attempt))
        assert not task.done(), task.result()
        return attempt, task

    def _request(self, provider, prompt, fields):
        names = fields.keys() & set(AgentOptions.__slots__)
        options = AgentOptions(**{name: fields.pop(name) for name in names})
        defaults = {"directory": self.directory, "model": MODELS[provider], "options": options}
        return Request(prompt, **defaults | fields)
