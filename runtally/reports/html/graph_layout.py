"""Places a workflow's nodes in layers, and leads each edge between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from graphlib import TopologicalSorter
from itertools import pairwise

from fast_sugiyama import from_edges

from runtally.reports.run_view import NodeView

_WIDE_PAGE, _NARROW_PAGE = 1130, 340
_MARGIN = 4
_MOST_CARDS = 40
_MOST_LAYERS_ACROSS = 7
# A graph of more nodes abreast than this has to be scrolled.
_MOST_ABREAST = 9
# An edge runs through the middle of its place, so this much of it is free on either side.
_BEND_INSET = 0.45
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
_NARROW_CARDS = Shape("cards", 150, 54, 30, 6, True, 19)
_ROWS = Shape("rows", 300, 34, 26, 16, True, 19)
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


@dataclass(frozen=True)
class Plan:
    """The place of each node that has an edge, and the places along each edge."""

    places: dict[int, Place]
    routes: list[list[Place]]

    @property
    def layers(self) -> int:
        return max((layer + 1 for layer, _ in self.places.values()), default=0)

    @property
    def breadth(self) -> float:
        return max((across + 1 for route in self.routes for _, across in route), default=0)

    def packed(self) -> "Plan":
        """Each layer keeps its order and starts at the side, so the first view is never empty."""
        nodes = set(self.places.values())
        used: dict[int, float] = defaultdict(float)
        moved = {}
        for place in sorted({place for route in self.routes for place in route}):
            layer, inset = place[0], 0 if place in nodes else _BEND_INSET
            moved[place] = layer, used[layer] - inset
            used[layer] += 1 - 2 * inset
        return Plan(
            {node: moved[place] for node, place in self.places.items()},
            [[moved[place] for place in route] for route in self.routes],
        )


def lay_out(nodes: Mapping[str, NodeView]) -> tuple[GraphLayout, ...]:
    """One for a wide page and, if it helps, one for a narrow page."""
    numbers = {node_id: number for number, node_id in enumerate(nodes)}
    edges = {
        (numbers[other], number)
        for number, view in enumerate(nodes.values())
        for other in view.node.depends_on
        if other in numbers
    }
    return _lay_out(len(nodes), tuple(sorted(edges)))


@lru_cache(maxsize=32)
def _lay_out(count: int, edges: tuple[Edge, ...]) -> tuple[GraphLayout, ...]:
    plan = _layered(_drawable(edges), count)
    shape = _CARDS if count <= _MOST_CARDS else _PILLS
    if plan.layers > _MOST_LAYERS_ACROSS and plan.breadth * _ROWS.width < _WIDE_PAGE:
        shape = _ROWS
    fitted = plan.packed() if plan.breadth > _MOST_ABREAST else plan
    wide = _drawn(fitted, count, len(edges), shape, _WIDE_PAGE)
    if count > _MOST_CARDS or wide.width <= _NARROW_PAGE:
        return (wide,)
    fitted = plan.packed() if plan.breadth * _NARROW_CARDS.width > _NARROW_PAGE else plan
    narrow = _drawn(fitted, count, len(edges), _NARROW_CARDS, _NARROW_PAGE)
    return (wide, narrow) if narrow.width < wide.width else (wide,)


def _drawn(plan: Plan, count: int, edge_count: int, shape: Shape, page_width: int) -> GraphLayout:
    places, layers, breadth = dict(plan.places), plan.layers, plan.breadth
    # Nodes without edges fill a grid below the others.
    columns = page_width // (shape.width + (shape.node_gap if shape.downward else shape.layer_gap))
    for index, node in enumerate(node for node in range(count) if node not in plan.places):
        row, column = divmod(index, columns)
        places[node] = (layers + row, column) if shape.downward else (column, breadth + row)
    corners = [_corner(places[node], shape) for node in range(count)]
    bends = [(layer, across - _BEND_INSET) for route in plan.routes for layer, across in route]
    extents = [*corners, *(_corner(place, shape) for place in bends)]
    return GraphLayout(
        shape,
        corners,
        [_path(route, shape) for route in plan.routes],
        edge_count - len(plan.routes),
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


def _layered(edges: Sequence[Edge], count: int) -> Plan:
    if not edges:
        return Plan({}, [])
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
        dummy_size=0.3,
        ranking_type="up",
        transpose=count <= _MOST_CARDS,
        check_layout=False,
    )
    points = {int(number): point for number, point in positions if number != root}
    top = max(y for _, y in points.values())
    left = min(x + (_BEND_INSET if number > root else 0) for number, (x, _) in points.items())
    places = {number: (round(top - y), x - left) for number, (x, y) in points.items()}
    steps = sorted((int(source), int(target)) for source, target in segments or ())
    after = dict(steps)
    routes = [[source, target] for source, target in steps if source < root]
    for route in routes:
        while route[-1] > root:
            route.append(after[route[-1]])
    return Plan(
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
