"""The detection study's results: tune on half of the images, score on the other half."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.detect import DETECTORS, metrics
from knowmat.detect._lee import FEWEST, weigh
from knowmat.report.blocks import Block, Dots, Table
from knowmat.stats import Estimate

BASELINES = ("lee", "softmax")
PUBLISHED = {"penultimate": 0.918, "matrix": 0.798, "lee": 0.937}
"""The paper's mean AUROC of each attack's best detector."""

LEAD = (
    "Can a detector that has seen only clean images tell successful attacks from correctly "
    "classified images, and from which representation? Detectors are fitted on training images. "
    "Half of the held-out images, with their attacked copies, choose each attack's detector and "
    "tune the Lee baseline; the other half gives every figure here. The softmax baseline is the "
    "model's own confidence. An AUROC of 0.5 is chance. Brackets are 95% bootstrap intervals over "
    "the scored images."
)
_RESAMPLES = 2000
_METRICS = ("auroc", "aupr", "fpr95", "auroc_paired", "auroc_best")

Scores = Mapping[str, Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class _Half:
    """Positions among all scored inputs: clean images, attacked ones, and where those came from."""

    clean: np.ndarray
    attacked: np.ndarray
    sources: np.ndarray

    def metrics(self, scores: np.ndarray) -> dict[str, float]:
        return metrics(scores[self.clean], scores[self.attacked])


def evaluate(
    names: Sequence[str], attacked: Mapping[str, Mapping[str, Tensor]], scores: Scores, seed: int
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The rows of samples.csv and the summary.

    Args:
        names: the n clean images.
        attacked: for each attack, the `index` of the images that it fooled, and `linf` and `l2`.
        scores: `scores[method][detector]` for the clean images, then each attack's in order.
    """
    n, rng = len(names), np.random.default_rng([seed, 1])
    tunes = rng.permutation(n) < n // 2
    # One resampling of images serves every cell, since all attacks start from the same images.
    weights = np.zeros((_RESAMPLES, n), np.float32)
    weights[:, ~tunes] = rng.multinomial(n - n // 2, [1 / (n - n // 2)] * (n - n // 2), _RESAMPLES)
    rows = list(_rows(names, tunes, attacked, scores))
    found: dict[str, Any] = {}
    draws: dict[str, list[np.ndarray]] = {method: [] for method in scores}
    first = n
    for attack, successes in attacked.items():
        sources = successes["index"].numpy()
        places, first = first + np.arange(len(sources)), first + len(sources)
        tune, test = (
            _Half(np.flatnonzero(side), places[side[sources]], sources[side[sources]])
            for side in (tunes, ~tunes)
        )
        methods: dict[str, Any] = {}
        found[attack] = {"fooled": len(sources), "scored": len(test.attacked), "methods": methods}
        if min(len(tune.attacked), len(test.attacked)) < FEWEST:
            continue
        for method, own in scores.items():
            if method == "lee":
                distances = own[method]
                own = {method: weigh(distances[tune.clean], distances[tune.attacked])(distances)}
                for place in (*test.clean, *test.attacked):
                    rows[place][f"lee_{attack}"] = own[method][place]
            methods[method], drawn = _tuned(own, tune, test, weights)
            draws[method].append(drawn)
    if not any(entry["methods"] for entry in found.values()):
        counts = ", ".join(f"{attack} {entry['fooled']}" for attack, entry in found.items())
        raise InvalidInput(
            f"No attack fooled the model on {FEWEST} images of each half (of {n}: {counts}). "
            "Attack more images, or choose stronger attacks."
        )
    return rows, {"scored": n - n // 2, "attacks": found} | _means(found, draws, n - n // 2)


def _rows(
    names: Sequence[str],
    tunes: np.ndarray,
    attacked: Mapping[str, Mapping[str, Tensor]],
    scores: Scores,
) -> Iterator[dict[str, Any]]:
    entries: list[tuple[Any, ...]] = [(None, i, 0.0, 0.0) for i in range(len(names))]
    for name, found in attacked.items():
        columns = (found[key].tolist() for key in ("index", "linf", "l2"))
        entries += [(name, i, linf, l2) for i, linf, l2 in zip(*columns, strict=True)]
    for place, (attack, i, linf, l2) in enumerate(entries):
        half = "tune" if tunes[i] else "score"
        yield {"input": names[i], "attack": attack, "half": half, "linf": linf, "l2": l2} | {
            method if method == detector else f"{method}_{detector}": values[place]
            for method, own in scores.items()
            for detector, values in own.items()
            if method != "lee"
        }


def _tuned(
    scores: Mapping[str, np.ndarray], tune: _Half, test: _Half, weights: np.ndarray
) -> tuple[dict[str, Any], np.ndarray]:
    """The metrics of the detector that did best on `tune`, and its resampled AUROCs."""
    choice = max(scores, key=lambda detector: tune.metrics(scores[detector])["auroc"])
    every, chosen = {name: test.metrics(values) for name, values in scores.items()}, scores[choice]
    drawn = resampled_auroc(
        chosen[test.clean], chosen[test.attacked], weights[:, test.clean], weights[:, test.sources]
    )
    overall = {
        "auroc": _estimate(every[choice]["auroc"], drawn, len(test.attacked)),
        "auroc_paired": metrics(chosen[test.sources], chosen[test.attacked])["auroc"],
        "auroc_best": max(found["auroc"] for found in every.values()),
    }
    return {"detector": choice, **every[choice], **overall, "detectors": every}, drawn


def resampled_auroc(
    clean: np.ndarray, attacked: np.ndarray, clean_counts: np.ndarray, attacked_counts: np.ndarray
) -> np.ndarray:
    """AUROC of (n,) and (m,) scores, repeated as each row of (B, n) and (B, m) counts says."""
    order = np.argsort(clean)
    below = np.pad(clean_counts[:, order].cumsum(1, dtype=np.float64), ((0, 0), (1, 0)))
    left, right = (np.searchsorted(clean[order], attacked, side) for side in ("left", "right"))
    wins = (attacked_counts * (below[:, left] + below[:, right]) / 2).sum(1)
    pairs = below[:, -1] * attacked_counts.sum(1)
    return wins / np.where(pairs > 0, pairs, math.nan)


def _estimate(value: float, draws: np.ndarray, n: int) -> Estimate:
    defined = draws[np.isfinite(draws)]
    low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) else (math.nan, math.nan)
    return Estimate(float(value), float(low), float(high), n)


def _means(found: dict[str, Any], draws: Mapping[str, list[np.ndarray]], n: int) -> dict[str, Any]:
    evaluated = [entry["methods"] for entry in found.values() if entry["methods"]]
    means: dict[str, Any] = {}
    for method, drawn in draws.items():
        cells = [
            methods[method] | {"auroc": methods[method]["auroc"].value} for methods in evaluated
        ]
        mean: dict[str, Any] = {key: np.mean([cell[key] for cell in cells]) for key in _METRICS}
        mean["auroc"] = _estimate(mean["auroc"], np.mean(drawn, 0), n)
        mean["detectors"] = {
            name: np.mean([cell["detectors"][name]["auroc"] for cell in cells])
            for name in cells[0]["detectors"]
        }
        means[method] = mean
    comparison = None
    if {"penultimate", "matrix"} <= means.keys():
        features, matrix = means["penultimate"], means["matrix"]
        gaps = np.mean(draws["penultimate"], 0) - np.mean(draws["matrix"], 0)
        comparison = {
            "auroc_gap": _estimate(features["auroc"].value - matrix["auroc"].value, gaps, n),
            "attacks_won": sum(
                m["penultimate"]["auroc"].value > m["matrix"]["auroc"].value for m in evaluated
            ),
            "attacks": len(evaluated),
            "detectors_won": sum(
                int(features["detectors"][name] > matrix["detectors"][name]) for name in DETECTORS
            ),
        }
    return {"means": means, "penultimate_against_matrix": comparison}


def blocks(summary: Mapping[str, Any]) -> list[Block]:
    """The report's tables and figure."""
    means, attacks, data = summary["means"], summary["attacks"], summary["data"]
    kinds = [method for method in means if method not in BASELINES]
    aurocs = {
        attack: {method: entry["methods"].get(method, {}).get("auroc") for method in means}
        for attack, entry in attacks.items()
    }
    found: list[Block] = [
        Table(
            "Means over attacks",
            ["method", "AUROC", "AUPR", "FPR at 95%", "paired", "hindsight", "paper"],
            [
                [method, *(mean[key] for key in _METRICS), PUBLISHED.get(method)]
                for method, mean in means.items()
            ],
            "'Paired' is the AUROC against only the images that the attack fooled, so a detector "
            "gains nothing by spotting which images are easy to fool. 'Hindsight' takes each "
            "attack's best detector on the scored half itself, like the paper's mean best AUROC.",
        )
    ]
    if comparison := summary["penultimate_against_matrix"]:
        lead = PUBLISHED["penultimate"] - PUBLISHED["matrix"]
        rows: list[list[Any]] = [
            ["lead in mean AUROC", comparison["auroc_gap"], lead],
            ["attacks won", f"{comparison['attacks_won']} of {comparison['attacks']}", "16 of 16"],
            ["detectors won", f"{comparison['detectors_won']} of 6", "5 of 6"],
        ]
        columns = ["", "measured", "paper"]
        found.append(Table("Penultimate features against the matrix", columns, rows))
    return [
        *found,
        Dots("AUROC by attack", "AUROC", aurocs, reference=0.5),
        Table(
            "Each attack's successes and AUROC",
            ["attack", "fooled", "scored", *means],
            [
                [attack, entry["fooled"], entry["scored"], *aurocs[attack].values()]
                for attack, entry in attacks.items()
            ],
            f"An attack with fewer than {FEWEST} successes in either half is left out of the "
            "means. summary.json has every detector's AUROC, AUPR and FPR on every attack.",
        ),
        Table(
            "Mean AUROC by detector",
            ["detector", *kinds],
            [[name, *(means[kind]["detectors"][name] for kind in kinds)] for name in DETECTORS],
        ),
        Table(
            "Images",
            ["trained on", "fitted on", "repeats dropped", "held out", "correct", "scored"],
            [[*data.values(), summary["scored"]]],
            "Held-out images that repeat a training image or each other are dropped. Only "
            "correctly classified ones are attacked, and they are the clean class.",
        ),
    ]
