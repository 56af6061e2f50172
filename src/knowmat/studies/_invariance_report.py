"""The tables and figures of the invariance study."""

from typing import Any

from knowmat.report.blocks import Block, Dots, Table
from knowmat.similarity import MEASURES
from knowmat.studies import _panels
from knowmat.studies._distances import MatrixMetric, Row

SYMMETRIES = ("teleport", "permute")
LEAD = (
    "Teleporting a network or permuting its units changes the weights and keeps the function. A "
    "description of the function should not move, where hidden activations do. Each drift is set "
    "beside what an attack does, and beside two controls: an untrained network, and another input."
)

_NETWORKS = ("ResNet-152", "DenseNet-121", "GoogLeNet")
_PANEL = {
    "cka": (0.908, 0.902, 0.935),
    "angular_cka": (0.432, 0.445, 0.361),
    "procrustes": (776.6, 1471.4, 632.1),
    "bures": (0.920, 0.925, 0.956),
    "soft_matching": (21.93, 60.73, 32.22),
    "rsa": (0.841, 0.908, 0.958),
    "distance_correlation": (0.908, 0.954, 0.970),
    "output_jsd": (0.001, 0.000, 0.001),
}
PAPER: Row = {
    "teleport_panel": {
        name: dict(zip(_NETWORKS, row, strict=True)) for name, row in _PANEL.items()
    },
    "teleport_matrix_relative_float64": 1e-15,
    "permute_matrix_share": [0.0010, 0.0014],
}
_PUBLISHED = {
    "teleport": "matrix about 1e-15 in float64",
    "permute": "matrix share 0.0010 to 0.0014",
}


def blocks(summary: Row, metric: MatrixMetric) -> list[Block]:
    found: list[Block] = [_drift_table(name, model, metric) for name, model in summary.items()]
    drifts = {
        (f"{name}: " if len(summary) > 1 else "") + kind: {
            part: condition[part]["relative"] for part in ("matrix", "features")
        }
        for name, model in summary.items()
        for kind, condition in model["conditions"].items()
    }
    found.append(
        Dots("Drift of the matrix and of the features", "relative distance", drifts, log=True)
    )
    paneled = {
        name: m for name, m in summary.items() if any(c["panel"] for c in m["conditions"].values())
    }
    if paneled:
        found.append(_beside_the_paper(paneled))
    return found + [_panel_table(name, model) for name, model in paneled.items()]


def _drift_table(name: str, model: Row, metric: MatrixMetric) -> Table:
    rows = []
    for kind, condition in model["conditions"].items():
        matrix, features = condition["matrix"], condition["features"]
        drifts = matrix["relative"], features["relative"], matrix["share"], features["share"]
        rows.append([kind, *drifts, _PUBLISHED.get(kind, "")])
    fooled = ""
    if model["fooled"] is not None:
        fooled = f" The attack changed {model['fooled']:,} predictions."
    refused = [f"{kind}: {reason}" for kind, reason in model["notes"].items() if kind in SYMMETRIES]
    return Table(
        f"Drift: {name}",
        ["change", "matrix", "features", "matrix, share", "features, share", "paper"],
        rows,
        f"Means over {model['inputs']:,} inputs of ‖A − B‖ / √(‖A‖² + ‖B‖²). A share is the mean "
        f"distance over the mean adversarial distance.{fooled} {metric.note(model['outputs'])} In "
        "float32, rounding flips a few units near zero, which moves the matrix. "
        + " ".join(refused),
    )


def _beside_the_paper(summary: Row) -> Table:
    panels = [
        model["conditions"].get("teleport", {}).get("panel", {}) for model in summary.values()
    ]
    rows = [
        [_panels.labelled(name), *(p.get(name) for p in panels), *_PANEL.get(name, (None,) * 3)]
        for name in MEASURES
    ]
    return Table(
        "The panel under teleportation",
        ["measure (if alike)", *summary, *(f"paper: {network}" for network in _NETWORKS)],
        rows,
        "Means over the draws, with intervals over the draws alone. The paper used 25,000 images, "
        "and procrustes and soft_matching grow with the root of their number.",
    )


def _panel_table(name: str, model: Row) -> Table:
    conditions = model["conditions"]
    shares = [kind for kind in SYMMETRIES if conditions.get(kind, {}).get("panel_share")]

    def row(measure: str) -> list[Any]:
        found = {kind: condition["panel"].get(measure) for kind, condition in conditions.items()}
        scores = [_panels.shown(measure, kind, s and s.value) for kind, s in found.items()]
        parts = [conditions[kind]["panel_share"].get(measure) for kind in shares]
        return [_panels.labelled(measure), *scores, *parts]

    notes = {measure: note for measure, note in model["notes"].items() if measure in MEASURES}
    return Table(
        f"The panel and its controls: {name}",
        ["measure (if alike)", *conditions, *(f"{kind}, share" for kind in shares)],
        [row(measure) for measure in MEASURES],
        "A share is the score's distance from that of alike features, over the attack's. The "
        "similarities and gromov_wasserstein move with the square of a small drift, and the matrix "
        "in proportion to it, so their shares are on different scales. " + _panels.footnote(notes),
    )
