"""Which nodes run again when a run is redone or forked from one of them."""

from collections.abc import Collection

from executor_service.graph.model import Graph
from service_kit.errors import InvalidArgument


def nodes_named(graph: Graph, name: str) -> list[str]:
    """One node, or all the nodes of an included block."""
    if name in graph.nodes:
        return [name]
    if block := [each for each in graph.nodes if each.startswith(f"{name}__")]:
        return block
    if (group := name.partition(".")[0]) in graph.nodes:
        raise InvalidArgument(f"{name} is inside the loop {group}; start from {group}")
    known = ", ".join(list(graph.nodes)[:30])
    raise InvalidArgument(f"the workflow has no node {name[:80]!r}; it has {known}")


def with_followers(graph: Graph, names: Collection[str]) -> set[str]:
    """These nodes, and all that depend on them or read them."""
    found = set(names)
    for node in sorted(graph.nodes.values(), key=lambda node: node.layer):
        if found.intersection((*node.depends_on, *node.reads)):
            found.add(node.id)
    return found


def with_ancestors(graph: Graph, names: Collection[str]) -> set[str]:
    found = set(names)
    for node in sorted(graph.nodes.values(), key=lambda node: -node.layer):
        if node.id in found:
            found.update(node.depends_on, node.reads)
    return found
