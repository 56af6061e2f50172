"""A circuit as DOT, and in a terminal."""

from itertools import groupby

from matplotlib.colors import to_hex

from knowmat.core.text import visible
from knowmat.report.circuit.figure import line_widths
from knowmat.report.circuit.graph import Drawable, first_size, heading, nodes_of, tested_on, verdict
from knowmat.report.colours import bar_colours

_LISTED = 10


def circuit_dot(circuit: Drawable, size: int | None) -> str:
    """For Graphviz. Nodes and edges carry their `effect`."""
    size = first_size(circuit) if size is None else size
    nodes, edges = nodes_of(circuit), circuit.largest(size)
    shown = {*circuit.nodes.index[[0, -1]], *edges["sender"], *edges["receiver"]}
    lines = ["digraph circuit {", f"  label={_quoted(verdict(circuit, size))};"]
    lines += ["  rankdir=BT;", "  node [shape=box, style=rounded];"]
    by_depth = sorted((nodes[name] for name in nodes if name in shown), key=lambda node: node.depth)
    for _, row in groupby(by_depth, lambda node: node.depth):
        own = (
            f'    {_quoted(n.name)} [label={_quoted(n.label)}, effect="{n.effect!r}"];' for n in row
        )
        lines += ["  {", "    rank=same;", *own, "  }"]
    effects = edges["effect"].to_numpy()
    for edge, width, colour in zip(
        edges.itertuples(), line_widths(effects), bar_colours(effects), strict=True
    ):
        style = f'penwidth={width:.2f}, color="{to_hex(colour)}", label={_quoted(edge.port)}'
        ends = f"{_quoted(edge.sender)} -> {_quoted(edge.receiver)}"
        lines.append(f'  {ends} [{style}, effect="{edge.effect!r}"];')
    return "\n".join([*lines, "}", ""])


def circuit_text(circuit: Drawable) -> str:
    inner = circuit.nodes.iloc[1:-1]
    nodes = inner.loc[inner["effect"].abs().nlargest(_LISTED).index].reset_index()
    parts = [heading(circuit)]
    for title, table in (("nodes", nodes), ("edges", circuit.largest(_LISTED))):
        safe = table.map(lambda cell: visible(cell) if isinstance(cell, str) else cell)
        parts.append(f"The largest {title}:\n{safe.to_string(index=False, float_format='%+.3g')}")
    if circuit.curve is not None:
        kept = circuit.curve.kept.to_frame().T.to_string(float_format="%.2f")
        parts.append(
            f"The share of the effect that the largest edges keep, in real runs on "
            f"{tested_on(circuit.curve)} (CMD {circuit.curve.cmd:.3f}):\n{kept}"
        )
    return "\n\n".join(parts)


def _quoted(text: str) -> str:
    return '"' + visible(text, 1000).replace("\\", "\\\\").replace('"', '\\"') + '"'
