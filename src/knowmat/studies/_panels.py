"""The similarity panel within a study, where one undefined measure must not stop the others."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import torch
from torch import Tensor

from knowmat.api.functions import features
from knowmat.core.errors import KnowmatError
from knowmat.core.representations import Pair, Representation
from knowmat.report.blocks import Cell
from knowmat.similarity import MEASURES, output_jsd
from knowmat.stats import Estimate
from knowmat.studies._models import logits

LEAST = 4
"""Fewer samples than this give no panel."""

_GROUPS = 10
_IGNORES_ORDER = "gromov_wasserstein"


class Activations(NamedTuple):
    """What a model makes of n inputs: (n, p) penultimate features and (n, C) logits."""

    features: Tensor
    logits: Tensor

    def take(self, index: np.ndarray) -> "Activations":
        return Activations(self.features[index], self.logits[index])


def activations(module: Callable[[Tensor], Any], batch: Tensor) -> tuple[Tensor, Tensor]:
    """The fields of `Activations`, on the CPU."""
    return features(module, batch).flatten(1).cpu(), logits(module, batch).cpu()


def stacked(views: Iterable[Sequence[Tensor]]) -> Activations:
    return Activations(*map(torch.cat, zip(*views, strict=True)))


def shuffled(views: Activations, seed: int) -> Activations:
    """The same rows in a random order that leaves none in its place."""
    order = np.random.default_rng(seed).permutation(len(views.logits))
    return views.take(np.roll(order, 1)[np.argsort(order)])


def scores(
    a: Activations, b: Activations, seed: int, names: Iterable[str] = MEASURES
) -> dict[str, Any]:
    """{"values": {measure: value}, "notes": {measure: why it is missing or partial}}."""
    features, outputs = (
        Pair(Representation(x, "the first model"), Representation(y, "the second model"))
        for x, y in zip(a, b, strict=True)
    )
    values, notes = {}, {}
    for name in names:
        try:
            score = MEASURES[name]._score(
                outputs if name == output_jsd.name else features, None, seed
            )
        except KnowmatError as error:
            notes[name] = str(error)
            continue
        values[name] = float(score)
        if score.subsampled:
            notes[name] = f"On {score.used:,} of the {score.total:,} samples."
    return {"values": values, "notes": notes}


def jackknife(
    a: Activations, b: Activations, seed: int, names: Iterable[str] = MEASURES
) -> dict[str, Any]:
    """`scores`, and under "errors" their standard errors from leaving out groups of samples.

    A bootstrap would repeat samples, and a repeat counts as a perfect match in every measure.
    """
    whole, n = scores(a, b, seed, names), len(a.logits)
    groups = np.random.default_rng(seed).permutation(n) % _GROUPS
    kept = [np.flatnonzero(groups != group) for group in range(min(n, _GROUPS))]
    parts = [scores(a.take(rows), b.take(rows), seed, whole["values"])["values"] for rows in kept]
    errors = {}
    for name in whole["values"]:
        if all(name in part for part in parts):
            # A measure that subsamples draws afresh for each part, so its spread is its error.
            factor = 1 if name in whole["notes"] else len(parts) - 1
            errors[name] = math.sqrt(factor * np.var([part[name] for part in parts]))
    return whole | {"errors": errors, "n": n}


def estimates(found: Mapping[str, Any]) -> dict[str, Estimate]:
    """The values of `jackknife`, with 95% intervals."""
    reach = scipy.stats.t.ppf(0.975, min(found["n"], _GROUPS) - 1)
    results = {}
    for name, value in found["values"].items():
        half = reach * found["errors"].get(name, math.nan)
        low, high = np.clip([value - half, value + half], *MEASURES[name].bounds).tolist()
        results[name] = Estimate(value, low, high, found["n"])
    return results


def notes(panels: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """For each measure that is missing or partial somewhere, the first reason."""
    found = ChainMap(*(panel["notes"] for panel in panels))
    return {name: found[name] for name in MEASURES if name in found}


def footnote(reasons: Mapping[str, str]) -> str:
    """The notes as text, with measures that share a reason named together."""
    by_reason = {
        "It ignores the order of samples, so its shuffled control cannot differ.": [_IGNORES_ORDER]
    }
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    return " ".join(f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())


def shown(name: str, condition: str, score: Cell) -> Cell:
    """The cell for a measure's score, unless the condition is a control that it cannot see."""
    blind = score is not None and (name, condition) == (_IGNORES_ORDER, "shuffled")
    return "cannot differ" if blind else score


def labelled(name: str) -> str:
    """A measure's name with the value that it gives to alike representations."""
    return f"{name} ({0 if MEASURES[name].is_distance else 1})"
