"""A project on disk whose workflows run through the embedded services."""

import json
from textwrap import dedent

import pytest

from executor_service.workflows.discovery import collect_files
from runtally.client import AsyncClient
from runtally.reports.gather import gather_run
from runtally.reports.run_json import run_json
from runtally_api.executor.v1.executor_pb2 import Workspace
from tests.tools import model_server as stand_in


class Project:
    """Each command starts the services anew, as the command line does."""

    def __init__(self, folder):
        self.folder = folder
        self.warnings = []
        # What reached the model server, in order.
        self.bodies = []

    def write(self, path, text):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(dedent(text))

    def workflow(self, name, text):
        self.write(f".runtally/workflows/{name}.yaml", f"name: {name}\n{dedent(text)}")

    def lines(self, path):
        return (self.folder / path).read_text().splitlines()

    def client(self):
        return AsyncClient(on_warning=self.warnings.append)

    async def _command(self, act):
        async with self.client() as client:
            return await self.view(client, (await act(client)).run_id)

    @staticmethod
    async def view(client, run_id):
        return run_json(await gather_run(client.executor, client.accounting, run_id))

    def start(self, client, wait):
        in_place = Workspace(no_worktree=True)
        return client.start("main", project=self.folder, workspace=in_place, wait=wait)

    async def run(self, text):
        self.workflow("main", text)
        return await self._command(lambda client: self.start(client, wait=True))

    async def resume(self, run, reload=False):
        files = collect_files("main", self.folder) if reload else None
        return await self._command(
            lambda client: client.resume(run["run_id"], reload=files, wait=True)
        )

    async def decide(self, run, decision, comment=""):
        return await self._command(
            lambda client: client.decide(run["run_id"], decision, comment, wait=True)
        )

    async def children(self, run):
        async with self.client() as client:
            listed = await client.list(parent_run_id=run["run_id"], include_sub_runs=True)
            return [await self.view(client, child.run_id) for child in reversed(listed)]

    def sent(self, tag):
        """The text of each request whose newest directive has this tag."""
        return [json.dumps(body) for found, body in self.bodies if found == tag]


@pytest.fixture
def project(tmp_path, scrubbed_process, monkeypatch):
    project, find_script = Project(tmp_path / "project"), stand_in.find_script

    def note_request(body):
        script, step = find_script(body)
        project.bodies.append((script.tag, body))
        return script, step

    monkeypatch.setattr(stand_in, "find_script", note_request)
    return project


def outputs(run):
    return {name: n["output"] for name, n in run["nodes"].items() if n["state"] == "completed"}


def states(run):
    return {name: node["state"] for name, node in run["nodes"].items()}


def tokens(totals):
    return totals["input_tokens"], totals["output_tokens"]


def spend(input_tokens, output_tokens):
    """A shell command that reports usage."""
    usage = {"model": "claude-sonnet-4-6", "input_tokens": input_tokens}
    line = json.dumps(usage | {"output_tokens": output_tokens}, separators=(",", ":"))
    return f"echo '{line}' >> $RUNTALLY_USAGE_FILE"
