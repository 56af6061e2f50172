"""A circuit's numbers as JSON."""

import json
import math
from pathlib import Path
from typing import Any

import pandas as pd

from knowmat.causal.circuits.curve import SHARES, Curve, curve_of, size_of
from knowmat.core.atomic import replacing
from knowmat.core.errors import StoreError

_VERSION = 1
_NODE_COLUMNS, _EDGE_COLUMNS = ["effect", "low", "high"], ["sender", "receiver", "port", "effect"]


def write_circuit(
    path: Path,
    nodes: pd.DataFrame,
    edges: pd.DataFrame,
    residual: float,
    pairs: int,
    model: str,
    curve: Curve | None,
) -> None:
    """Tables are objects of columns. An interval that is not known is null."""
    columns = {c: [None if math.isnan(n) else n for n in nodes[c].tolist()] for c in _NODE_COLUMNS}
    content = {
        "knowmat_circuit_format": _VERSION,
        "model": model,
        "pairs": pairs,
        "residual": residual,
        "curve": curve
        and {
            "edges": curve.kept.index.tolist(),
            "kept": curve.kept.tolist(),
            "pairs": curve.pairs,
            "held_out": curve.held_out,
        },
        "nodes": {"name": nodes.index.tolist(), **columns},
        "edges": {column: edges[column].tolist() for column in _EDGE_COLUMNS},
    }
    with replacing(path) as file:
        file.write(json.dumps(content).encode())


def read_circuit(path: Path) -> dict[str, Any]:
    """The arguments of `Circuit`."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content["knowmat_circuit_format"]) > _VERSION:
            raise StoreError(
                f"{path} has format {version}, from a newer knowmat. Upgrade to open it."
            )
        nodes = pd.DataFrame(content["nodes"]).set_index("name")[_NODE_COLUMNS].astype(float)
        edges = pd.DataFrame(content["edges"])[_EDGE_COLUMNS].astype({"effect": float})
        if not {*edges["sender"], *edges["receiver"]} <= set(nodes.index) or nodes.empty:
            raise ValueError
        if curve := content["curve"]:
            kept = dict(zip(map(int, curve["edges"]), map(float, curve["kept"]), strict=True))
            if not kept.keys() >= {size_of(share, len(edges)) for share in SHARES}:
                raise ValueError
            curve = curve_of(kept, int(curve["pairs"]), bool(curve["held_out"]))
        about = {
            key: kind(content[key])
            for key, kind in (("residual", float), ("pairs", int), ("model", str))
        }
    except OSError as error:
        raise StoreError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, TypeError):
        raise StoreError(
            f"{path} is damaged, or is no circuit. Give a file that C.save wrote, or save it again."
        ) from None
    return {"nodes": nodes, "edges": edges, "curve": curve, **about}
