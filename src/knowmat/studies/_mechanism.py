"""The wall-crossing conjecture: does coherence fall as an attack switches more units?"""

import os
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from knowmat import stats
from knowmat.analysis.pattern import hamming
from knowmat.core.attempts import first_success
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.report.blocks import UNDECIDED, Block, Cell, Dots, Table, is_above
from knowmat.studies import _pairs
from knowmat.studies._attack_list import Attacks
from knowmat.studies._distances import group_rows
from knowmat.studies._result import Result
from knowmat.studies._study import Options, Row, Study

PUBLISHED = {"apgd": -0.343, "deepfool": -0.304, "square": -0.341}
"""The paper's ρ(H, A | d_Ψ), on VGG."""

_FEWEST = 8
_CONTROLS = {"d_logits": ("d_logits",), "l2": ("l2",), "both": ("d_logits", "l2")}
_LABELS = ("given d_Ψ", "given ‖δ‖", "given both")
_LEAD = (
    "H counts the units and pooling windows that differ between a clean image and its attacked "
    "copy. If crossing walls is what lowers coherence A, then among changes of one size, H goes "
    "with a lower A and a larger matrix distance d_M. The paper takes the logit distance d_Ψ for "
    "that size; this report also takes the change's own ℓ2 norm ‖δ‖, in pixels. Values are partial "
    "Spearman correlations, and brackets are 95% bootstrap intervals over images."
)


@leaves_as_found
def mechanism(
    models: Any = None,
    inputs: Any = None,
    *,
    attacks: Attacks | None = None,
    rtol: float | None = None,
    pairs: str | os.PathLike[str] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Partial correlations of the Hamming distance with A and with d_M, by model and attack.

    The arguments are those of `coherence`, whose `pairs` folder this can share.
    """
    paper = _pairs.PAPER | {"models": ("torchvision:vgg16",), "attacks": tuple(PUBLISHED)}
    study = Study("mechanism", models, inputs, options, default=_pairs.DEFAULT, paper=paper)
    for source in study.sources:
        # A model that is not ReLU-like is refused here, before any attack is spent on it.
        if prepared := first_success(source.load().prepare, study.samples):
            hamming(source.load().module, prepared.x, prepared.x)
    rows = _pairs.measured_pairs(study, attacks, rtol, pairs)
    for row in rows:
        if row["hamming"] is None:
            place = f"{row['model']}: {row['attack']} on {row['input']}"
            study.failed[place] = "The model runs other operations on the attacked input."
    summary = summarise(rows, study.choose("resamples", None), study.seed)
    return study.finish(_LEAD, rows, summary, _blocks(rows, summary["correlations"]))


def summarise(rows: Sequence[Row], resamples: int, seed: int) -> dict[str, Any]:
    """`correlations[model][attack][target][control]`, over the pairs that pass the guard."""
    found: dict[str, Any] = {}
    for (model, attack), cell in group_rows(rows, "model", "attack").items():
        kept = [row for row in cell if _usable(row)]
        median = float(np.median([row["hamming"] for row in kept])) if kept else None
        found.setdefault(model, {})[attack] = {"pairs": len(kept), "median_hamming": median} | {
            target: {
                name: _correlation(kept, target, control, resamples, seed)
                for name, control in _CONTROLS.items()
            }
            for target in ("coherence", "d_matrix")
        }
    return {"correlations": found}


def _usable(row: Row) -> bool:
    return row["guard"] and row["hamming"] is not None


def _correlation(
    rows: Sequence[Row], target: str, control: Sequence[str], resamples: int, seed: int
) -> stats.Estimate | None:
    if len(rows) < _FEWEST:
        return None
    counts, values = ([row[key] for row in rows] for key in ("hamming", target))
    # An attack that spends its whole budget has one ‖δ‖; ranking its rounding errors would not do.
    given = np.array([[row[key] for key in control] for row in rows])
    given *= np.ptp(given, axis=0) > 1e-4 * given.max(0)
    try:
        return stats.bootstrap(
            stats.partial_spearman, counts, values, given, resamples=resamples, seed=seed
        )
    except InvalidInput:  # H is constant, or the controls fix its order.
        return None


def _is_negative(correlation: stats.Estimate | None) -> Cell:
    if correlation is None:
        return None
    positive = is_above(correlation, 0)
    return UNDECIDED if positive is None else not positive


def _blocks(rows: Sequence[Row], found: dict[str, Any]) -> list[Block]:
    cells = [(model, attack, cell) for model, own in found.items() for attack, cell in own.items()]
    blocks: list[Block] = [
        Table(
            "Hamming distance and coherence: ρ(H, A)",
            ["model", "attack", "pairs", *_LABELS, "negative, given d_Ψ", "paper: VGG, given d_Ψ"],
            [
                [
                    model,
                    attack,
                    cell["pairs"],
                    *cell["coherence"].values(),
                    _is_negative(cell["coherence"]["d_logits"]),
                    PUBLISHED.get(attack),
                ]
                for model, attack, cell in cells
            ],
            f"The conjecture predicts negative values. A correlation needs {_FEWEST} pairs whose "
            "logits moved, and something left to correlate. FGSM and Square spend their whole "
            "budget, so their ‖δ‖ varies only where pixels clip.",
        ),
        Table(
            "Hamming distance and matrix distance: ρ(H, d_M)",
            ["model", "attack", "median H", *_LABELS],
            [
                [model, attack, cell["median_hamming"], *cell["d_matrix"].values()]
                for model, attack, cell in cells
            ],
            "The conjecture predicts positive values. At a fixed d_Ψ, A is a falling function of "
            "d_M, so given d_Ψ the two tables are one finding, not two.",
        ),
    ]
    for model, own in found.items():
        values = {
            attack: dict(zip(_LABELS, cell["coherence"].values(), strict=True))
            | {"paper: VGG, given d_Ψ": PUBLISHED.get(attack)}
            for attack, cell in own.items()
        }
        blocks.append(Dots(f"ρ(H, A) on {model}", "partial Spearman ρ", values, reference=0))
        blocks += _pairs.scatter([row for row in rows if _usable(row)], model, "hamming", "H")
    return blocks
