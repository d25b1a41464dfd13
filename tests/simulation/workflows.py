"""Random workflows, and their files.

Each node is handed a task: one line that says which node it is and all that it was given. In it,
`@NAME` stands for whatever that node has last left in the checkout.
"""

import itertools
import json
from dataclasses import dataclass, field

LOOP_ENDS = "DONE"
FAN_OUT_ITEMS = ("a", "b")
# What a node that looks at the outside world may find there.
READINGS = ("v1", "v2")
WAITS = ("delay", "event")
DELAY_SECONDS = 0.5
_LENIENT_RULES = ("one_success", "none_failed_min_one_success", "all_done")


@dataclass
class Node:
    name: str
    # "call", "prompt", "agent", "gate", "delay", "event", "loop", "sub_run" or "fan_out".
    kind: str
    needs: list[str]
    rule: str = "all_success"
    # The node whose output must be READINGS[0] for this one to run.
    condition: str = ""
    # Its output is "new" each time, always the "same", a "reading", or a loop's "round".
    gives: str = "new"
    always_run: bool = False
    retries: bool = False
    times_out: bool = False
    # A sub-run that is not handed its dependencies' outputs, but finds their work in the checkout.
    reads_checkout: bool = False
    body: list["Node"] = field(default_factory=list)
    # The nodes whose editing lets this one run again, itself included.
    edited_with: set[str] = field(default_factory=set)

    def with_body(self):
        yield self
        for node in self.body:
            yield from node.with_body()


class Workflow:
    def __init__(self, random):
        self._random = random
        self._names = (f"n{number}" for number in itertools.count(1))
        self.rerun_uncertain = random.random() < 0.5
        self.max_parallel = random.choice((1, 2, 16))
        kinds = {"call": 10, "prompt": 1, "agent": 3, "gate": 4, "delay": 1, "event": 1}
        kinds |= {"loop": 1, "sub_run": 3, "fan_out": 1}
        # Some workflows are mostly gates, and others mostly sub-runs.
        kinds[random.choice(list(kinds))] *= 4
        first = self._build_and_ship(kinds) if random.random() < 0.3 else []
        self.nodes = self._graph(random.randint(2, 5), kinds, first)
        self.by_name = {each.name: each for node in self.nodes for each in node.with_body()}
        _note_edits(self.nodes, set())

    def files(self, versions):
        """`versions` says how often each node has been edited."""
        files = {}
        self._write(files, "main", self.nodes, versions)
        return files

    def field_of(self, name):
        """The part of a wait's output that other nodes read. The rest says how long it took."""
        return {"delay": ".status", "event": ".payload"}.get(self.by_name[name].kind, "")

    def _build_and_ship(self, kinds):
        """A common opening that chance would seldom give: a sub-run works on a fresh build."""
        gives = self._random.choice(("new", "reading", "same"))
        build = Node(next(self._names), "call", [], gives=gives, always_run=True)
        ship = Node(next(self._names), "sub_run", [build.name], reads_checkout=True)
        ship.body = self._graph(3, {**kinds, "sub_run": 0, "fan_out": 0})
        return [build, ship]

    def _graph(self, size, kinds, first=()):
        nodes = list(first)
        while len(nodes) < size:
            earlier = self._random.sample(nodes, min(len(nodes), self._random.choice((0, 1, 1))))
            if nodes and nodes[-1] not in earlier and self._random.random() < 0.75:
                earlier.append(nodes[-1])
            nodes.append(self._node(earlier, kinds))
        if nodes[-1].kind in WAITS:
            # A graph's result is its last node's whole output, which the model must know.
            nodes.append(self._node(nodes[-1:], {"call": 1}))
        return nodes

    def _node(self, needs, kinds):
        random = self._random
        (kind,) = random.choices(list(kinds), list(kinds.values()))
        if not needs and random.random() < 0.5:
            kind = "call"
        node = Node(next(self._names), kind, [each.name for each in needs])
        if (readers := [n for n in needs if n.gives == "reading"]) and random.random() < 0.25:
            node.condition = readers[0].name
        if kind == "call":
            node.always_run = random.random() < (0.2 if needs else 0.6)
            node.gives = random.choice(
                ("reading", "reading", "same", "new") if node.always_run else ("new", "new", "same")
            )
            node.retries, node.times_out = random.random() < 0.1, random.random() < 0.1
            if needs and not node.condition and random.random() < 0.2:
                node.rule = random.choice(_LENIENT_RULES)
        elif kind == "loop":
            node.body = self._loop_body(kinds)
        elif kind == "sub_run":
            inner = {**kinds, "gate": 2, "sub_run": int(kinds["sub_run"] > 1), "fan_out": 0}
            node.body = self._graph(random.randint(2, 3), inner)
            node.reads_checkout = all(n.kind == "call" for n in needs) and random.random() < 0.5
        elif kind == "fan_out":
            node.body = self._graph(random.randint(1, 2), {"call": 5, "agent": 2, "delay": 1})
        return node

    def _loop_body(self, kinds):
        first = self._random.choice(("", "call", "agent", "gate", "gate", *WAITS))
        body = [Node(next(self._names), first, [])] if first in kinds else []
        return [*body, Node(next(self._names), "call", [n.name for n in body], gives="round")]

    def _write(self, files, name, nodes, versions):
        document = {
            "name": name,
            "provider": "anthropic",
            "model": "claude-sonnet-4-6",
            "mutates_checkout": False,
            "max_parallel": self.max_parallel,
            "on_uncertain": "rerun" if self.rerun_uncertain else "pause",
            "returns": nodes[-1].name,
            "nodes": [self._keys(files, node, versions, "$INPUTS.given", "") for node in nodes],
        }
        files[f".runtally/workflows/{name}.yaml"] = json.dumps(document)

    def _keys(self, files, node, versions, given, previous):
        keys = {"id": node.name, "depends_on": node.needs, "trigger_rule": node.rule}
        if node.condition:
            keys["when"] = f"${node.condition}.output == '{READINGS[0]}'"
        outputs = [f"${name}.output{self.field_of(name)}" for name in node.needs]
        in_checkout = [f"@{name}" for name in node.needs]
        passed_on = "+".join([given, *(in_checkout if node.reads_checkout else outputs)])
        head = task(node, versions, "$INPUTS.job", "$INPUTS.item", given, previous)
        if node.kind == "call":
            # The function adds the outputs itself, so runtally knows them from `depends_on` alone.
            keys |= {"call": "tests.simulation.steps:call", "with": {"task": head}}
            keys["always_run"] = node.always_run
            if node.retries:
                keys["retry"] = {"max_attempts": 1, "delay_ms": 1000, "on_error": "all"}
            if node.times_out:
                keys["timeout"] = 300
        elif node.kind == "prompt":
            keys["prompt"] = "|".join([head, *outputs])
        elif node.kind == "agent":
            keys |= {"prompt": "|".join([head, *outputs]), "provider": "claude", "context": "fresh"}
        elif node.kind == "delay":
            keys["wait"] = {"duration_ms": DELAY_SECONDS * 1000 + versions.get(node.name, 0)}
        elif node.kind == "event":
            keys["wait"] = {"event": "|".join([head, *outputs]), "deadline_ms": 86_400_000}
        elif node.kind == "gate":
            keys["approval"] = {"message": "|".join([head, *outputs]), "capture_response": True}
        elif node.kind == "loop":
            last = f"$LOOP_PREV.{node.body[-1].name}.output"
            body = [self._keys(files, each, versions, passed_on, last) for each in node.body]
            keys["loop_group"] = {"nodes": body, "until": LOOP_ENDS, "max_iterations": 3}
        else:
            self._write(files, node.name, node.body, versions)
            keys |= {"workflow": node.name, "with": {"job": "$INPUTS.job", "given": passed_on}}
            if node.kind == "sub_run":
                keys["with"]["item"] = "$INPUTS.item"
            else:
                items = json.dumps(FAN_OUT_ITEMS)
                keys["fan_out"] = {"items": items, "as": "item", "join": "all_success"}
        return keys


def task(node, versions, job, item, given, previous, *outputs):
    """`previous` is the output of a loop's last round. A missing output is written as "none"."""
    version = str(versions.get(node.name, 0))
    return "|".join([node.name, version, job, item, given, previous, *outputs])


def _note_edits(nodes, above):
    below = {}
    for node in nodes:
        inherited = above.union(*[below[name] for name in node.needs])
        node.edited_with = inherited | {node.name}
        below[node.name] = inherited | {each.name for each in node.with_body()}
        # A loop's body is part of its definition, whereas a sub-run's has a file of its own.
        _note_edits(node.body, below[node.name] if node.kind == "loop" else node.edited_with)
