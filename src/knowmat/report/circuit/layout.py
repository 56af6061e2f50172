"""Where a circuit's nodes and edges lie: a row for each depth, with the input at the bottom.

All edges of one sender rise in one lane, and each leaves it just below its receiver. grandalf
orders and places the nodes and the lanes of each row.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace

import pandas as pd
from grandalf.graphs import Edge, Graph, Vertex
from grandalf.layouts import SugiyamaLayout

from knowmat.report.circuit.graph import Node

Point = tuple[float, float]
Place = tuple[str, int]
"""A node's name and a row: its own, or one that its lane passes."""

ROW, BOX_HEIGHT, CHARACTER = 46, 20, 6.8  # In pixels, for labels of 11 pixels.
_LANE, _GAP, _PADDING = 1, 6, 12
_PORTS = {"q": -0.3, "k": 0.0, "v": 0.3, "": 0.0}  # Where each enters, as a share of the width.


@dataclass(frozen=True)
class Layout:
    """In pixels, from the top left.

    Attributes:
        boxes: each node's middle and width.
        paths: for each edge, points in pairs of one x. Curves lead from one pair to the next.
        rows: the height of each row, and the layers in it.
    """

    width: float
    height: float
    boxes: dict[str, tuple[float, float, float]]
    paths: list[list[Point]]
    rows: list[tuple[float, str]]


def layout_of(nodes: Mapping[str, Node], edges: pd.DataFrame) -> Layout:
    first, *_, last = nodes
    shown = {first, last, *edges["sender"], *edges["receiver"]}
    depths = sorted({nodes[name].depth for name in shown})
    rows = {name: depths.index(nodes[name].depth) for name in nodes if name in shown}
    links = list(zip(edges["sender"], edges["receiver"], strict=True))
    # A hidden edge holds in its row a node that nothing feeds.
    fed = {first, *edges["receiver"]}
    xs = _placed(nodes, rows, [*links, *((first, name) for name in rows if name not in fed)])

    def y(row: int) -> float:
        return (len(depths) - 0.5 - row) * ROW

    boxes = {name: (xs[name, row], y(row), _width(nodes[name])) for name, row in rows.items()}
    paths = []
    for (sender, receiver), port in zip(links, edges["port"], strict=True):
        lane = ((xs[sender, row], y(row)) for row in range(rows[sender], rows[receiver]))
        points = [(x, middle + side * BOX_HEIGHT / 2) for x, middle in lane for side in (1, -1)]
        x, middle, width = boxes[receiver]
        paths.append([*points[1:], (x + _PORTS.get(port, 0) * width, middle + BOX_HEIGHT / 2)])
    layers = [
        dict.fromkeys(nodes[n].layer for n in rows if rows[n] == row) for row in range(len(depths))
    ]
    width = max(*xs.values(), *(x + own / 2 for x, _, own in boxes.values())) + _GAP
    return Layout(
        width,
        len(depths) * ROW,
        boxes,
        paths,
        [(y(n), ", ".join(own)) for n, own in enumerate(layers)],
    )


def _width(node: Node) -> float:
    return CHARACTER * len(node.label) + _PADDING


def _placed(
    nodes: Mapping[str, Node], rows: Mapping[str, int], links: list[tuple[str, str]]
) -> dict[Place, float]:
    """The x of each node in its row, and of its lane in the rows above."""
    steps: dict[tuple[Place, Place], None] = {}
    for sender, receiver in links:
        lane = [(sender, row) for row in range(rows[sender], max(rows[receiver], rows[sender] + 1))]
        steps |= dict.fromkeys(zip(lane, [*lane[1:], (receiver, rows[receiver])], strict=True))
    vertices = {key: Vertex(key) for step in steps for key in step}
    for (name, row), vertex in vertices.items():
        vertex.view = SimpleNamespace(w=_width(nodes[name]) if row == rows[name] else _LANE, h=1)
    joined = [Edge(vertices[start], vertices[end]) for start, end in steps if start[1] < end[1]]
    xs: dict[Place, float] = {}
    left = float(_GAP)
    for component in Graph(list(vertices.values()), joined).C:
        drawing = SugiyamaLayout(component)
        drawing.xspace = _GAP
        drawing.init_all(inverted_edges=[])
        drawing.draw(2.5)
        own = sorted(component.sV, key=lambda vertex: vertex.view.xy[0])
        xs |= _packed([(vertex.data, vertex.view.xy[0], vertex.view.w) for vertex in own], left)
        left = max(xs[vertex.data] + vertex.view.w / 2 for vertex in own) + _GAP
    return xs


def _packed(items: list[tuple[Place, float, float]], left: float) -> dict[Place, float]:
    """Moved to start at `left`, and apart where the library lets two overlap. They come by x."""
    shift = left - min(x - width / 2 for _, x, width in items)
    ends: dict[int, float] = {}
    found = {}
    for key, x, width in items:
        found[key] = max(x + shift, ends.get(key[1], 0) + width / 2)
        ends[key[1]] = found[key] + width / 2 + _GAP
    return found
