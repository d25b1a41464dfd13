"""Places a workflow's nodes in layers, and leads each edge between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from graphlib import TopologicalSorter
from itertools import pairwise

from fast_sugiyama import from_edges

from runtally.reports.run_view import NodeView

_PAGE_WIDTH = 1130
_MARGIN = 4
_MOST_CARDS = 40
# An edge needs a place in every layer that it passes, so long edges can far outnumber the nodes.
_MOST_PASSES = 5000

Edge = tuple[int, int]
# A layer, and a place across it in nodes' breadths.
Place = tuple[int, float]


@dataclass(frozen=True)
class Shape:
    name: str
    width: int
    height: int
    layer_gap: int
    node_gap: int
    downward: bool
    # How much of a name fits.
    characters: int


_CARDS = Shape("cards", 160, 54, 32, 14, False, 19)
_ROWS = Shape("rows", 300, 34, 22, 16, True, 22)
_PILLS = Shape("pills", 132, 22, 36, 6, False, 18)


@dataclass(frozen=True)
class GraphLayout:
    shape: Shape
    # The top left corner of each node, in the order in which they were given.
    corners: list[tuple[int, int]]
    # SVG paths.
    edges: list[str]
    edges_left_out: int
    width: int
    height: int


def lay_out(nodes: Mapping[str, NodeView]) -> GraphLayout:
    numbers = {node_id: number for number, node_id in enumerate(nodes)}
    edges = {
        (numbers[other], number)
        for number, view in enumerate(nodes.values())
        for other in view.node.depends_on
        if other in numbers
    }
    return _lay_out(len(nodes), tuple(sorted(edges)))


@lru_cache(maxsize=32)
def _lay_out(count: int, edges: tuple[Edge, ...]) -> GraphLayout:
    drawn = _drawable(edges)
    places, routes = _layers(drawn, count)
    layers = 1 + max((layer for layer, _ in places.values()), default=0)
    breadth = 1 + max((across for _, across in places.values()), default=0)
    shape = _CARDS if count <= _MOST_CARDS else _PILLS
    if layers > 7 and breadth * _ROWS.width < _PAGE_WIDTH:
        shape = _ROWS
    # Nodes without edges fill a grid beside the others.
    per_line = layers if shape.downward else _PAGE_WIDTH // (shape.width + shape.layer_gap)
    first_line = breadth if places else 0
    for index, node in enumerate([node for node in range(count) if node not in places]):
        places[node] = index % per_line, first_line + index // per_line
    corners = [_corner(places[node], shape) for node in range(count)]
    extents = [*corners, *(_corner(place, shape) for route in routes for place in route)]
    return GraphLayout(
        shape,
        corners,
        [_path(route, shape) for route in routes],
        len(edges) - len(drawn),
        max((x for x, _ in extents), default=0) + shape.width + _MARGIN,
        max((y for _, y in extents), default=0) + shape.height + _MARGIN,
    )


def _drawable(edges: Sequence[Edge]) -> list[Edge]:
    """All of them, unless the longest have to go."""
    needs = defaultdict(list)
    for source, target in edges:
        needs[target].append(source)
    depth: dict[int, int] = {}
    for node in TopologicalSorter(needs).static_order():
        depth[node] = 1 + max((depth[source] for source in needs[node]), default=0)
    passes = {(source, target): depth[target] - depth[source] - 1 for source, target in edges}
    shortest_first = sorted(edges, key=passes.__getitem__)
    room, drawn = _MOST_PASSES, []
    for edge in shortest_first:
        if (room := room - passes[edge]) < 0:
            break
        drawn.append(edge)
    return drawn


def _layers(edges: Sequence[Edge], count: int) -> tuple[dict[int, Place], list[list[Place]]]:
    """The place of each node that has an edge, and the places along each edge."""
    if not edges:
        return {}, []
    # The library wants numbers without gaps, and gives the next ones to the bends of edges.
    linked = sorted({node for edge in edges for node in edge})
    numbers = {node: number for number, node in enumerate(linked)}
    root, targets = len(linked), {target for _, target in edges}
    # A root that is not drawn joins all parts of the graph, so that they are placed as one.
    pairs = [(root, numbers[node]) for node in linked if node not in targets]
    pairs += [(numbers[source], numbers[target]) for source, target in edges]
    ((positions, _, _, segments),) = from_edges(
        pairs,
        vertex_spacing=1,
        ranking_type="up",
        transpose=count <= _MOST_CARDS,
        check_layout=False,
    )
    points = {int(number): point for number, point in positions if number != root}
    top, left = max(y for _, y in points.values()), min(x for x, _ in points.values())
    places = {number: (round(top - y), x - left) for number, (x, y) in points.items()}
    steps = sorted((int(source), int(target)) for source, target in segments or ())
    after = dict(steps)
    routes = [[source, target] for source, target in steps if source < root]
    for route in routes:
        while route[-1] > root:
            route.append(after[route[-1]])
    return (
        {node: places[number] for node, number in numbers.items()},
        [[places[number] for number in route] for route in routes],
    )


def _corner(place: Place, shape: Shape) -> tuple[int, int]:
    layer, across = place
    x: float
    y: float
    if shape.downward:
        x, y = across * (shape.width + shape.node_gap), layer * (shape.height + shape.layer_gap)
    else:
        x, y = layer * (shape.width + shape.layer_gap), across * (shape.height + shape.node_gap)
    return _MARGIN + round(x), _MARGIN + round(y)


def _path(route: Sequence[Place], shape: Shape) -> str:
    """It curves between layers, and goes straight through them."""
    width, height, half = shape.width, shape.height, shape.layer_gap // 2
    path = ""
    for (x1, y1), (x2, y2) in pairwise(_corner(place, shape) for place in route):
        if shape.downward:
            x1, y1, x2 = x1 + width // 2, y1 + height, x2 + width // 2
            curve = f"C{x1} {y1 + half} {x2} {y1 + half // 2} {x2} {y2 - 5}v5"
        else:
            x1, y1, y2 = x1 + width, y1 + height // 2, y2 + height // 2
            curve = f"C{x1 + half} {y1} {x1 + half // 2} {y2} {x2 - 5} {y2}h5"
        path += f"{'L' if path else 'M'}{x1} {y1}{curve}"
    return path
