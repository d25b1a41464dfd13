"""A step and an attempt without an engine, for testing expressions and single nodes."""

import json
import uuid
from pathlib import Path
from types import SimpleNamespace

from executor_service.expressions.scope import Producer, Scope
from executor_service.graph.model import ProjectSettings, Step
from executor_service.graph.outcomes import Completed
from executor_service.workflows.loader import load_workflow


def make_step(directory=Path("/"), outputs=None, variables=None, **run):
    """`outputs` holds text, or outcomes, by node id. `run` overrides the run's attributes."""
    facts = {
        "run_id": "run-1",
        "message": "",
        "inputs": {},
        "settings": ProjectSettings(),
        "base_branch": "main",
        "directory": directory,
        "import_directory": directory,
        "artifacts_dir": directory,
        "state_dir": directory,
        "log_dir": directory,
        "files_dir": directory,
    }
    outcomes = {
        name: Completed(output) if isinstance(output, str) else output
        for name, output in (outputs or {}).items()
    }
    return Step(SimpleNamespace(**facts | run), outcomes, variables or {})


def scope_of(*names):
    return Scope({name: Producer(name) for name in names})


class RecordingAttempt:
    def __init__(self, mark=None):
        self.process_mark = mark or {"RUNTALLY_MARK_TEST": uuid.uuid4().hex}
        self.usage_file = Path("/dev/null")
        self.stopped = self.is_winding_down = False
        self.continues = None
        self.sent = self.short = False
        self.reports = []
        self.activities = []
        self.logged = []
        self.report = self.reports.append
        self.progress = self.activities.append
        self.log = self.logged.append

    def mark_sent(self):
        self.sent = True

    def mark_short(self):
        self.short = True

    @property
    def transcript(self):
        return "".join(self.logged)


def load_node(keys, producers=(), files=None):
    """The action of a node with these keys, which depends on nodes with the given ids."""
    nodes = [{"id": name, "bash": "true"} for name in producers]
    nodes.append({"id": "tested", "depends_on": list(producers), **keys})
    text = json.dumps({"name": "test", "nodes": nodes}, ensure_ascii=False)
    workflow = load_workflow({".runtally/workflows/test.yaml": text, **(files or {})}, "test")
    return workflow.graph.nodes["tested"].action


async def run_node(keys, directory, outputs=None, attempt=None, files=None, **run):
    """Load one node and run it once, after nodes that gave these `outputs`."""
    for path, text in (files or {}).items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)
    work = load_node(keys, list(outputs or ()), files)
    return await work.run(make_step(directory, outputs, **run), attempt or RecordingAttempt())
