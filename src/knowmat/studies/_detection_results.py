"""The detection study's results: tune on half of the images, score on the other half."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.analysis.gaussians import FEWEST, weigh
from knowmat.core.errors import InvalidInput
from knowmat.detect import DETECTORS, metrics
from knowmat.stats import Estimate

ADAPTIVE, OOD = "adaptive", "ood"
METRICS = ("auroc", "aupr", "fpr95", "auroc_paired", "auroc_best")
AUROCS = ("auroc", "auroc_mahalanobis")
"""The figures that have intervals: that of the chosen detector, and that of a fixed one."""

_RESAMPLES = 2000

Scores = Mapping[str, Mapping[str, np.ndarray]]
Successes = Mapping[str, Tensor]
"""The images that an attack fooled: their `index` among the clean ones, `x`, `linf` and `l2`."""
Resampled = dict[str, dict[str, np.ndarray]]
"""For each method and each of `AUROCS`, the observed value followed by the resampled ones."""


@dataclass(frozen=True)
class _Half:
    """Positions among all scored inputs of clean and suspect images, and the suspects' origins."""

    clean: np.ndarray
    suspect: np.ndarray
    sources: np.ndarray

    def metrics(self, scores: np.ndarray) -> dict[str, float]:
        return metrics(scores[self.clean], scores[self.suspect])


def evaluate(
    names: Sequence[str],
    attacked: Mapping[str, Successes],
    scores: Scores,
    seed: int,
    adaptive: Successes | None = None,
    foreign: Sequence[str] = (),
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The rows of samples.csv and the summary.

    Args:
        names: the n clean images.
        attacked: for each attack, the `index` of the images that it fooled, and `linf` and `l2`.
        scores: `scores[method][detector]` for the clean images, then each attack's in order, then
            the adaptive attack's, then the out-of-distribution images.
        adaptive: the successes of the adaptive attack.
        foreign: the names of the out-of-distribution images.
    """
    n, rng = len(names), np.random.default_rng([seed, 1])
    # One resampling of images serves every cell, since all attacks start from the same images.
    tunes, weights = _split(n, rng)
    groups = dict(attacked) | ({ADAPTIVE: adaptive} if adaptive else {})
    if foreign:
        own_tunes, own_weights = _split(len(foreign), rng)
        tunes, weights = np.append(tunes, own_tunes), np.hstack([weights, own_weights])
        groups[OOD] = {"index": n + torch.arange(len(foreign))}
    rows = list(_rows([*names, *foreign], n, tunes, groups, scores))
    found: dict[str, Any] = {}
    resampled: dict[str, Resampled] = {}
    first = n
    for name, successes in groups.items():
        sources = successes["index"].numpy()
        places, first = first + np.arange(len(sources)), first + len(sources)
        tune, test = (
            _Half(np.flatnonzero(side[:n]), places[side[sources]], sources[side[sources]])
            for side in (tunes, ~tunes)
        )
        methods: dict[str, Any] = {}
        found[name] = {"fooled": len(sources), "scored": len(test.suspect), "methods": methods}
        if min(len(tune.suspect), len(test.suspect)) < FEWEST:
            continue
        resampled[name] = {}
        for method, own in scores.items():
            if method == "lee":
                distances = own[method]
                own = {method: weigh(distances[tune.clean], distances[tune.suspect])(distances)}
                for place in (*test.clean, *test.suspect):
                    rows[place][f"lee_{name}"] = own[method][place]
            methods[method], resampled[name][method] = _tuned(own, tune, test, weights, n)
        found[name]["germ_lead"] = _germ_leads(resampled[name], len(test.suspect))
    if foreign:
        found[OOD]["images"] = found[OOD].pop("fooled")
    attacks = {name: found.pop(name) for name in attacked}
    counted = [name for name in attacks if name in resampled]
    if not counted:
        counts = ", ".join(f"{attack} {entry['fooled']}" for attack, entry in attacks.items())
        raise InvalidInput(
            f"No attack fooled the model on {FEWEST} images of each half (of {n}: {counts}). "
            "Attack more images, or choose stronger attacks."
        )
    scored = n - n // 2
    means = _means(
        [attacks[a]["methods"] for a in counted], [resampled[a] for a in counted], scored
    )
    return rows, {"scored": scored, "attacks": attacks} | means | found


def _split(n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Which of n images tune, and how often each of the others counts: once, then resampled."""
    tunes, scored = rng.permutation(n) < n // 2, n - n // 2
    weights = np.zeros((1 + _RESAMPLES, n), np.float32)
    weights[0, ~tunes] = 1
    weights[1:, ~tunes] = rng.multinomial(scored, [1 / scored] * scored, _RESAMPLES)
    return tunes, weights


def _rows(
    names: Sequence[str], n: int, tunes: np.ndarray, groups: Mapping[str, Successes], scores: Scores
) -> Iterator[dict[str, Any]]:
    entries: list[tuple[Any, ...]] = [(None, i, 0.0, 0.0) for i in range(n)]
    for name, found in groups.items():
        index = found["index"].tolist()
        sizes = (found[k].tolist() if k in found else [None] * len(index) for k in ("linf", "l2"))
        entries += [(name, *entry) for entry in zip(index, *sizes, strict=True)]
    for place, (attack, i, linf, l2) in enumerate(entries):
        half = "tune" if tunes[i] else "score"
        yield {"input": names[i], "attack": attack, "half": half, "linf": linf, "l2": l2} | {
            method if method == detector else f"{method}_{detector}": values[place]
            for method, own in scores.items()
            for detector, values in own.items()
            if method != "lee"
        }


def _tuned(
    scores: Mapping[str, np.ndarray], tune: _Half, test: _Half, weights: np.ndarray, n: int
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The metrics of the detector that did best on `tune`, and the resampled `AUROCS`."""
    choice = max(scores, key=lambda detector: tune.metrics(scores[detector])["auroc"])
    every, chosen = {name: test.metrics(values) for name, values in scores.items()}, scores[choice]
    counts = weights[:, test.clean], weights[:, test.sources]
    resampled = {
        key: resampled_auroc(scores[name][test.clean], scores[name][test.suspect], *counts)
        for key, name in zip(AUROCS, (choice, "mahalanobis"), strict=True)
        if name in scores
    }
    overall: dict[str, Any] = {
        key: _estimate(values, len(test.suspect)) for key, values in resampled.items()
    }
    if test.sources.max() < n:  # Out-of-distribution images have no clean twins.
        overall["auroc_paired"] = metrics(chosen[test.sources], chosen[test.suspect])["auroc"]
    overall["auroc_best"] = max(found["auroc"] for found in every.values())
    return {"detector": choice, **every[choice], **overall, "detectors": every}, resampled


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


def _estimate(values: np.ndarray, n: int) -> Estimate:
    defined = values[1:][np.isfinite(values[1:])]
    low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) else (math.nan, math.nan)
    return Estimate(float(values[0]), float(low), float(high), n)


def _germ_leads(resampled: Resampled, n: int) -> dict[str, dict[str, Estimate]]:
    """The germ's `AUROCS` less each other method's, on the same resamples of images."""
    return {
        method: {key: _estimate(resampled["germ"][key] - values, n) for key, values in own.items()}
        for method, own in resampled.items()
        if "germ" in resampled and method != "germ"
    }


def _means(
    attacks: Sequence[Mapping[str, Any]], resampled: Sequence[Resampled], n: int
) -> dict[str, Any]:
    averaged = {
        method: {key: np.mean([each[method][key] for each in resampled], 0) for key in own}
        for method, own in resampled[0].items()
    }
    means: dict[str, Any] = {}
    for method, own in averaged.items():
        cells = [methods[method] for methods in attacks]
        means[method] = {key: _estimate(values, n) for key, values in own.items()}
        means[method] |= {key: np.mean([cell[key] for cell in cells]) for key in METRICS[1:]}
        means[method]["detectors"] = {
            name: np.mean([cell["detectors"][name]["auroc"] for cell in cells])
            for name in cells[0]["detectors"]
        }
    comparison = None
    if {"penultimate", "matrix"} <= means.keys():
        features, matrix = means["penultimate"]["detectors"], means["matrix"]["detectors"]
        overall, *gaps = (
            _estimate(each["penultimate"]["auroc"] - each["matrix"]["auroc"], n)
            for each in (averaged, *resampled)
        )
        comparison = {
            "auroc_gap": overall,
            "auroc_gaps": gaps,
            "attacks_won": sum(gap.value > 0 for gap in gaps),
            "attacks": len(attacks),
            "detectors_won": sum(int(features[name] > matrix[name]) for name in DETECTORS),
        }
    leads = _germ_leads(averaged, n)
    return {"means": means, "germ_lead": leads, "penultimate_against_matrix": comparison}
