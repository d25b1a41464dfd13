"""The plain model of a workflow: given the results so far, which tasks are due, and what stands.

It knows nothing of invocations, events or fingerprints. A result stands for a task if it was made
for exactly that task.
"""

import json
from enum import Enum

from tests.simulation.workflows import FAN_OUT_ITEMS, LOOP_ENDS, READINGS, WAITS, task


class State(Enum):
    """How a node stands that has no output."""

    WAITING = "waiting"
    SKIPPED = "skipped"
    FAILED = "failed"


class Expectation:
    def __init__(self, job, versions):
        self._job = job
        self._versions = versions
        # Every task that the workflow has reached, and its output or State.
        self.tasks = {}
        # What each loop, sub-run, fan-out and wait that it has reached is given.
        self.given = {}
        self.result = self._graph(job.workflow.nodes, "-", "-", "")

    def _graph(self, nodes, item, given, previous):
        results = {}
        for node in nodes:
            needed = [results[name] for name in node.needs]
            if State.WAITING in needed:
                results[node.name] = State.WAITING
            elif not _is_triggered(node.rule, needed) or (
                node.condition and results[node.condition] != READINGS[0]
            ):
                results[node.name] = State.SKIPPED
            else:
                outputs = [each if isinstance(each, str) else "none" for each in needed]
                results[node.name] = self._node(node, item, given, previous, outputs)
        last = results[nodes[-1].name]
        return _unfinished(results.values()) or ("" if last is State.SKIPPED else last)

    def _node(self, node, item, given, previous, outputs):
        if not node.body:
            due = task(node, self._versions, self._job.name, item, given, previous, *outputs)
            self.tasks[due] = self._job.result_of(node, due)
            if node.kind in WAITS:
                self.given[node.name, item, previous] = due
            return self.tasks[due]
        given = self.given[node.name, item, previous] = "+".join([given, *outputs])
        if node.kind == "sub_run":
            return self._graph(node.body, item, given, "")
        if node.kind == "fan_out":
            results = [self._graph(node.body, each, given, "") for each in FAN_OUT_ITEMS]
            return _unfinished(results) or json.dumps(results, separators=(",", ":"))
        result = ""
        while isinstance(result, str) and not result.endswith(LOOP_ENDS):
            result = self._graph(node.body, item, given, result)
        return result


def _unfinished(results):
    return next((state for state in (State.FAILED, State.WAITING) if state in results), None)


def _is_triggered(rule, needed):
    completed = sum(isinstance(each, str) for each in needed)
    return {
        "all_success": completed == len(needed),
        "one_success": completed > 0,
        "none_failed_min_one_success": completed > 0 and State.FAILED not in needed,
        "all_done": True,
    }[rule]
