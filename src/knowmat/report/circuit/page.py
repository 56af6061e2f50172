"""A circuit as one HTML file. Each size has its layout in it, so the script only draws."""

from typing import Any

import numpy as np

from knowmat.core.text import json_values, visible
from knowmat.report.circuit.figure import LEGEND, line_widths, node_limit
from knowmat.report.circuit.graph import (
    MOST_DRAWN,
    Drawable,
    first_size,
    heading,
    nodes_of,
    sizes_of,
    tested_on,
    verdict,
)
from knowmat.report.circuit.layout import BOX_HEIGHT, CHARACTER, layout_of
from knowmat.report.colours import for_pages
from knowmat.report.pages import TEMPLATES

_LISTED = 12  # Of each node's senders, and of its receivers.


def circuit_page(circuit: Drawable, size: int | None) -> str:
    """It opens at `size`. Nodes are known by their numbers, and an edge by its rank."""
    size = first_size(circuit) if size is None else max(1, size)
    nodes, ranked = nodes_of(circuit), circuit.largest(1.0).reset_index(drop=True)
    numbers = {name: number for number, name in enumerate(nodes)}
    sizes = sorted({size, *sizes_of(circuit)})
    layouts = {}
    for drawn in {min(own, MOST_DRAWN) for own in sizes}:
        layout = layout_of(nodes, ranked[:drawn])
        layouts[drawn] = {
            "width": layout.width,
            "height": layout.height,
            "left": CHARACTER * max(len(label) for _, label in layout.rows) + 12,
            "boxes": [[numbers[name], *np.round(box, 1)] for name, box in layout.boxes.items()],
            "paths": [np.round(points).astype(int) for points in layout.paths],
            "rows": layout.rows,
        }
    ends = (ranked.groupby(end).head(_LISTED).index for end in ("sender", "receiver"))
    listed = ranked.loc[ranked.index[:MOST_DRAWN].union(next(ends)).union(next(ends))]
    curve = circuit.curve
    data: dict[str, Any] = for_pages() | {
        "nodes": [
            {"name": visible(name), "label": node.label, **circuit.nodes.loc[name]}
            for name, node in nodes.items()
        ],
        "edges": [
            [e.Index, numbers[e.sender], numbers[e.receiver], e.port, e.effect]
            for e in listed.itertuples()
        ],
        "widths": line_widths(ranked["effect"].to_numpy()[:MOST_DRAWN]).round(2),
        "limit": node_limit([node.effect for node in nodes.values()], circuit.effect),
        "sizes": [
            {
                "size": own,
                "drawn": min(own, MOST_DRAWN),
                "verdict": verdict(circuit, own),
                "kept": curve and curve.kept.get(own),
            }
            for own in sizes
        ],
        "first": sizes.index(size),
        "layouts": layouts,
        "boxHeight": BOX_HEIGHT,
        "listed": _LISTED,
    }
    return TEMPLATES.get_template("circuit/page.html").render(
        model=visible(circuit.model),
        heading=heading(circuit),
        legend=LEGEND if ranked["port"].any() else LEGEND.partition(" A head")[0],
        curve=curve and f"Effect kept, on {tested_on(curve)}",
        cmd=curve and f"{curve.cmd:.3f}",
        settings=json_values(data),
    )
