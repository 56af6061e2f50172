"""Coherence under attack: how much of the matrix's movement the logits show."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise, product
from typing import Any, Unpack

import numpy as np

from knowmat import stats
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.report.blocks import UNDECIDED, Block, Cell, Dots, Table, is_above, text
from knowmat.studies import _pairs
from knowmat.studies._attack_list import Attacks
from knowmat.studies._distances import group_rows
from knowmat.studies._models import PAPER_MODELS
from knowmat.studies._pairs import FILTERS
from knowmat.studies._result import Result
from knowmat.studies._study import Options, Row, Study

_NETWORKS = ("ResNet-152", "DenseNet-121", "GoogLeNet", "ResNet-18", "AlexNet", "VGG")
PUBLISHED = {
    attack: dict(zip(_NETWORKS, medians, strict=True))
    for attack, medians in {
        "fgsm": (0.0303, 0.0606, 0.05, 0.0932, 0.453, 0.191),
        "pgd": (0.0998, 0.216, 0.203, 0.338, 1.72, 1.25),
        "cw": (0.0239, 0.0272, 0.037, 0.0547, 0.168, 0.0619),
        "deepfool": (0.0164, 0.01, 0.0108, 0.015, 0.099, 0.0255),
        "apgd": (0.113, 0.192, 0.228, 0.229, 1.28, 0.837),
        "square": (0.0146, 0.0273, 0.0183, 0.0373, 0.228, 0.0834),
    }.items()
}
"""The paper's median coherence, by attack and network."""

_PUBLISHED_W = 0.9206
_GROUPING = (("deepfool", "cw", "square"), ("fgsm",), ("pgd", "apgd"))
_QUANTITIES = {"coherence": "the ratio", "d_logits": "d_Ψ", "d_matrix": "d_M"}
_LEAD = (
    "An attack moves the logits by d_Ψ and the knowledge matrix by d_M. Coherence A = (d_Ψ/d_M)² "
    "is 1 when one input coordinate changes within one linear region, and lower when more of the "
    "matrix's movement cancels in its row sums. Do attacks fall in the same order on every model, "
    "and does the ratio say more than d_Ψ or d_M alone? Brackets are 95% bootstrap intervals over "
    "images."
)


@leaves_as_found
def coherence(
    models: Any = None,
    inputs: Any = None,
    *,
    attacks: Attacks | None = None,
    rtol: float | None = None,
    pairs: str | os.PathLike[str] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Median coherence for each model and attack, their order, and the models' concordance.

    Args:
        attacks: names such as "pgd:steps=5", callables, or a dict that names them.
        rtol: the relative error of each matrix distance; 0 is exact.
        pairs: where attacked pairs are kept, `out`/pairs by default. `mechanism` can share it.
    """
    paper = _pairs.PAPER | {"models": PAPER_MODELS}
    study = Study("coherence", models, inputs, options, default=_pairs.DEFAULT, paper=paper)
    rows = _pairs.measured_pairs(study, attacks, rtol, pairs)
    summary = summarise(rows, study.choose("resamples", None), study.seed)
    return study.finish(_LEAD, rows, summary, _blocks(rows, summary))


def summarise(rows: Sequence[Row], resamples: int, seed: int) -> dict[str, Any]:
    """`counts[model][attack]`; and for each filter, `medians`, `ordering` and `kendall_w`."""
    counts: dict[str, Any] = {}
    summary: dict[str, Any] = {"counts": counts} | {name: {"medians": {}} for name in FILTERS}
    for (model, attack), cell in group_rows(rows, "model", "attack").items():
        passed = {name: sum(row[name] for row in cell) for name in ("correct", *FILTERS)}
        counts.setdefault(model, {})[attack] = {"pairs": len(cell)} | passed
        for name in FILTERS:
            medians = summary[name]["medians"].setdefault(model, {})
            if kept := [row for row in cell if row[name]]:
                medians[attack] = {
                    key: stats.bootstrap(np.median, [row[key] for row in kept], seed=seed)
                    for key in _QUANTITIES
                }
    for name in FILTERS:
        medians = summary[name]["medians"]
        summary[name]["ordering"] = {
            model: sorted(own, key=lambda attack: own[attack]["coherence"].value)
            for model, own in medians.items()
        }
        summary[name]["kendall_w"] = _concordance([r for r in rows if r[name]], resamples, seed)
    return summary


def _concordance(rows: Sequence[Row], resamples: int, seed: int) -> dict[str, Any] | None:
    """W of the models over the attacks that all have pairs for, with an interval over images."""
    cells = group_rows(rows, "model", "attack")
    models, attacks, images = (_distinct(rows, key) for key in ("model", "attack", "input"))
    attacks = [attack for attack in attacks if all((m, attack) in cells for m in models)]
    if len(models) < 2 or len(attacks) < 2:
        return None
    position = {image: i for i, image in enumerate(images)}
    found: dict[str, Any] = {"models": models, "attacks": attacks}
    for key in _QUANTITIES:
        table = np.full((len(images), len(models), len(attacks)), math.nan)
        for i, j in np.ndindex(table.shape[1:]):
            for row in cells[models[i], attacks[j]]:
                table[position[row["input"]], i, j] = row[key]

        def concordance(picks: np.ndarray, table: np.ndarray = table) -> float:
            return stats.kendall_w(_medians(table[picks.astype(int)]))

        try:
            every = np.arange(len(images))
            found[key] = {
                "w": stats.bootstrap(concordance, every, resamples=resamples, seed=seed),
                "null": stats.permutation_null(
                    stats.kendall_w, _medians(table), permutations=resamples - 1, seed=seed
                ),
            }
        except InvalidInput:  # Every attack gave the same median, so there is no order.
            found[key] = None
    return found


def _medians(table: np.ndarray) -> np.ndarray:
    """`np.nanmedian` along the first axis, several times faster and silent on empty cells."""
    ordered, count = np.sort(table, 0), np.isfinite(table).sum(0)
    return np.take_along_axis(ordered, np.stack([(count - 1) // 2, count // 2]), 0).mean(0)


def _distinct(rows: Sequence[Row], key: str) -> list[str]:
    return list(dict.fromkeys(row[key] for row in rows))


def _blocks(rows: Sequence[Row], summary: dict[str, Any]) -> list[Block]:
    models, attacks = _distinct(rows, "model"), _distinct(rows, "attack")
    plain = re.sub(r"[-_]", "", " ".join(models).lower())
    networks = [n for n in _NETWORKS if n.replace("-", "").lower() in plain] or _NETWORKS[:1]

    def medians(name: str, attack: str, key: str = "coherence") -> dict[str, Any]:
        found = summary[name]["medians"]
        return {model: found[model].get(attack, {}).get(key) for model in models}

    def with_paper(attack: str) -> dict[str, Any]:
        published = PUBLISHED.get(attack, {})
        return medians("guard", attack) | {f"paper: {n}": published.get(n) for n in networks}

    def published_range(attack: str) -> Cell:
        values = PUBLISHED.get(attack, {}).values()
        return f"{text(min(values))} to {text(max(values))}" if values else None

    blocks: list[Block] = [
        Dots(
            "Median coherence",
            "median A",
            {attack: with_paper(attack) for attack in attacks},
            "The paper's networks have torchvision's weights, and its attacks the budgets of the "
            "preset 'paper'. This run's attacks are listed with the settings below.",
            log=True,
        ),
        Table(
            "Median A, guard filter",
            ["attack", *with_paper(attacks[0]), "paper: six networks"],
            [[attack, *with_paper(attack).values(), published_range(attack)] for attack in attacks],
            f"Over {FILTERS['guard']}. An attack that failed but moved the logits counts.",
        ),
    ]
    for name in ("strict", "fooled"):
        cells = [[attack, *medians(name, attack).values()] for attack in attacks]
        note = f"Over {FILTERS[name]}."
        blocks.append(Table(f"Median A, {name} filter", ["attack", *models], cells, note))
    blocks += [_ordering(summary), _agreement(summary)]
    blocks.append(
        Table(
            "Pairs and median distances",
            ["model", "attack", "pairs", "right before", *FILTERS, "d_Ψ", "d_M"],
            [
                [model, attack, *count.values()]
                + [medians("guard", attack, key)[model] for key in ("d_logits", "d_matrix")]
                for model, counts in summary["counts"].items()
                for attack, count in counts.items()
            ],
            "The number of pairs that pass each filter; distances are under the guard filter. "
            "Without labels, an input's class is the model's own prediction.",
        )
    )
    guarded = [row for row in rows if row["guard"]]
    for model in models:
        blocks += _pairs.scatter(guarded, model, "d_logits", "d_Ψ")
    return blocks


def _ordering(summary: dict[str, Any]) -> Table:
    rows: list[list[Cell]] = []
    for name in FILTERS:
        for model, order in summary[name]["ordering"].items():
            if len(order) < 2:
                continue
            medians = summary[name]["medians"][model]
            found = {attack: medians[attack]["coherence"] for attack in order}
            chain = order[0]
            for before, attack in pairwise(order):
                sign = ">" if is_above(found[attack], found[before]) else "~"
                chain += f" {sign} {attack}"
            rows.append([name, model, chain, _in_the_papers_groups(found)])
    published = " > ".join("{" + ", ".join(group) + "}" for group in _GROUPING)
    return Table(
        "Attacks by falling d_M/d_Ψ",
        ["filter", "model", "order", "in the paper's groups"],
        rows,
        f"~ is undecided: the two intervals overlap. The paper's groups are {published}.",
    )


def _in_the_papers_groups(coherence: Mapping[str, stats.Estimate]) -> Cell:
    answers = {
        is_above(coherence[b], coherence[a])
        for lower, higher in combinations(_GROUPING, 2)
        for a, b in product(lower, higher)
        if a in coherence and b in coherence
    }
    if not answers:
        return None
    if False in answers:
        return False
    return UNDECIDED if None in answers else True


def _agreement(summary: dict[str, Any]) -> Table:
    rows: list[list[Cell]] = []
    for name in FILTERS:
        found = summary[name]["kendall_w"] or {}
        for key, label in _QUANTITIES.items():
            if found.get(key):
                sizes = len(found["models"]), len(found["attacks"])
                published = _PUBLISHED_W if (name, key) == ("guard", "coherence") else None
                w, null = found[key]["w"], found[key]["null"]
                rows.append([name, label, *sizes, w, null.p_value, published])
    return Table(
        "Kendall's W: do the models order the attacks alike?",
        ["filter", "median of", "models", "attacks", "W", "p", "paper: six networks"],
        rows,
        "p is against shuffled orders, whose mean W is 1/models. Where W on d_Ψ is as high as on "
        "the ratio, the logits alone show the agreement.",
    )
