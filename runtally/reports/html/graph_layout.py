"""Places a workflow's nodes in columns by depth, and wraps the columns to the page's width."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter

from runtally.reports.run_view import NodeView

WIDTH = 1080
_MARGIN = 22
_MOST_EDGES = 2000


@dataclass(frozen=True)
class Scale:
    name: str
    most_nodes: float
    width: int
    height: int
    column_gap: int
    row_gap: int
    rows: int
    band_gap: int


_SCALES = (
    Scale("cards", 30, 176, 58, 38, 18, 6, 14),
    Scale("pills", 400, 86, 18, 19, 5, 16, 18),
    Scale("dots", float("inf"), 7, 7, 2, 2, 40, 0),
)


@dataclass(frozen=True)
class Box:
    node: NodeView
    column: int
    band: int
    x: float
    y: float


@dataclass(frozen=True)
class GraphLayout:
    scale: Scale
    boxes: list[Box]
    # SVG paths. Left out where they would hide the nodes.
    edges: list[str]
    height: float


def lay_out(nodes: Mapping[str, NodeView]) -> GraphLayout:
    scale = next(scale for scale in _SCALES if len(nodes) <= scale.most_nodes)
    needs = {
        node_id: [other for other in view.node.depends_on if other in nodes]
        for node_id, view in nodes.items()
    }
    if not any(needs.values()):
        columns = [[node_id] for node_id in nodes]
    else:
        columns = _columns(needs, scale.rows)
    step_x, step_y = scale.width + scale.column_gap, scale.height + scale.row_gap
    per_band = (WIDTH - 2 * _MARGIN + scale.column_gap) // step_x
    left = (WIDTH - min(per_band, len(columns)) * step_x + scale.column_gap) / 2
    boxes: dict[str, Box] = {}
    top: float = scale.row_gap
    for band, first in enumerate(range(0, len(columns), per_band)):
        in_band = columns[first : first + per_band]
        tallest = max(map(len, in_band))
        for offset, column in enumerate(in_band):
            for row, node_id in enumerate(column):
                y = top + (row + (tallest - len(column)) / 2) * step_y
                boxes[node_id] = Box(nodes[node_id], offset, band, left + offset * step_x, y)
        top += tallest * step_y + scale.band_gap
    links = [(source, target) for target, sources in needs.items() for source in sources]
    drawn = links if scale.name != "dots" and len(links) <= _MOST_EDGES else []
    edges = [_edge(boxes[source], boxes[target], scale) for source, target in drawn]
    return GraphLayout(scale, list(boxes.values()), edges, top - scale.band_gap)


def _columns(needs: Mapping[str, list[str]], rows: int) -> list[list[str]]:
    depth: dict[str, int] = {}
    for node_id in TopologicalSorter(needs).static_order():
        depth[node_id] = 1 + max((depth[other] for other in needs[node_id]), default=-1)
    layers: dict[int, list[str]] = defaultdict(list)
    for node_id in needs:
        layers[depth[node_id]].append(node_id)
    columns = []
    place: dict[str, float] = {}
    for _, layer in sorted(layers.items()):
        # Beside its dependencies, a node's edges cross fewer others.
        layer.sort(key=lambda n: sum(place[other] for other in needs[n]) / (len(needs[n]) or 1))
        place.update((node_id, index - len(layer) / 2) for index, node_id in enumerate(layer))
        columns += [layer[first : first + rows] for first in range(0, len(layer), rows)]
    return columns


def _edge(source: Box, target: Box, scale: Scale) -> str:
    x1, y1 = source.x + scale.width, source.y + scale.height / 2
    x2, y2 = target.x, target.y + scale.height / 2
    half = scale.column_gap / 2
    if source.band == target.band and source.column + 1 == target.column:
        return f"M{x1:g} {y1:g}C{x1 + half:g} {y1:g} {x1 + half / 2:g} {y2:g} {x2:g} {y2:g}"
    if source.band != target.band and scale.name == "pills":
        return f"M{x1:g} {y1:g}h{half:g}M{x2 - half:g} {y2:g}H{x2:g}"
    # Anything longer runs in the gap above its target, so that it crosses as few nodes as it can.
    lane = target.y - scale.row_gap / 2
    return f"M{x1:g} {y1:g}h{half:g}V{lane:g}H{x2 - half:g}V{y2:g}H{x2:g}"
