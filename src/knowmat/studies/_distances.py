"""Distances among several matrices at once, with each matrix's rows computed only once.

`displacement` serves one pair. A study has a pair for every two models and two controls for each,
so here all matrices meet the same random probes, and the cost grows with models, not with pairs.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.analysis.arguments import check_plain_rule
from knowmat.api.functions import matrix
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.arguments import whole
from knowmat.core.classes import choose, output_indices
from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.runs.same_model import check_same_model
from knowmat.stats import Estimate, bootstrap
from knowmat.studies._study import Row, Study
from knowmat.studies._unchanged import logits_now

_BLOCK_BYTES = 1 << 26
_CHECKED_TASKS = 256


@dataclass(frozen=True)
class MatrixMetric:
    """How matrices are made and compared.

    Attributes:
        classes: the rows that count; None for all.
        probes: random combinations of those rows that stand in for them; 0 to use every row.
    """

    rule: str
    classes: list[int] | None
    probes: int

    @classmethod
    def checked(cls, rule: str, classes: Any, probes: Any) -> "MatrixMetric":
        check_plain_rule(rule, "a study")
        everything = classes is None or (isinstance(classes, str) and classes == "all")
        return cls(
            rule, None if everything else output_indices(classes), whole(probes, "probes", 0)
        )

    def is_exact(self, outputs: int) -> bool:
        return not self.probes or len(self.classes or range(outputs)) <= self.probes + 1

    def note(self, outputs: int) -> str:
        rows = "all rows" if self.classes is None else f"the rows of {len(self.classes)} classes"
        if self.is_exact(outputs):
            return f"Matrix distances are exact, over {rows}."
        return (
            f"Matrix distances are over {rows}, estimated from {self.probes} random probes; the "
            "intervals include that noise."
        )

    def distances(
        self,
        cases: Mapping[Any, tuple[Callable[[Tensor], Any], Tensor]],
        pairs: Sequence[tuple[Hashable, Hashable]],
        seed: int,
    ) -> list[Row]:
        """For each pair of keys of `cases`, which are (model, x), how far apart the matrices are.

        `relative` is ‖A − B‖ / √(‖A‖² + ‖B‖²): 0 for equal matrices, and near 1 for orthogonal
        ones or very unequal sizes. `scale_free` is the same after both are scaled to length 1.
        """
        logits: dict[Hashable, Tensor] = {}
        streams: dict[Hashable, Iterator[Tensor]] = {}
        for key in dict.fromkeys(key for pair in pairs for key in pair):
            found = matrix(*cases[key], rule=self.rule)
            classes = choose(self.classes, found.shape[0])
            logits[key], streams[key] = found.logits[classes], self._rows(found, classes, seed)
        sizes: dict[Hashable, np.ndarray] = {key: np.zeros(2) for key in streams}
        gaps, products = np.zeros((2, len(pairs), 2))
        for blocks in zip(*streams.values(), strict=True):
            block = dict(zip(streams, blocks, strict=True))
            sizes = {key: sizes[key] + _squares(rows) for key, rows in block.items()}
            gaps += [_squares(block[a] - block[b].to(block[a])) for a, b in pairs]
            products += [_products(block[a], block[b]) for a, b in pairs]
        return [
            {
                "d_matrix": math.sqrt(gap.sum()),
                "rms": math.sqrt(gap.sum() / (len(logits[a]) * (cases[a][1].numel() + 1))),
                "relative": math.sqrt(gap.sum() / ((sizes[a] + sizes[b]).sum() or 1)),
                "relative_no_bias": math.sqrt(gap[0] / (sizes[a][0] + sizes[b][0] or 1)),
                "scale_free": _scale_free(gap, product, sizes[a], sizes[b]),
                "scale_free_no_bias": _scale_free(gap[0], product[0], sizes[a][0], sizes[b][0]),
                "d_logits": math.sqrt(square(logits[a] - logits[b].to(logits[a]))),
            }
            for (a, b), gap, product in zip(pairs, gaps, products, strict=True)
        ]

    def _rows(self, matrix: KnowledgeMatrix, classes: list[int], seed: int) -> Iterator[Tensor]:
        """Blocks of W·M, where WᵀW selects `classes`, exactly or on average."""
        if self.is_exact(matrix.shape[0]):
            step = max(1, _BLOCK_BYTES // (4 * matrix.shape[1]))
            return (matrix.rows(classes[i : i + step]) for i in range(0, len(classes), step))
        signs = np.random.default_rng(seed).choice([-1.0, 1.0], (self.probes, len(classes)))
        # What all classes share can dwarf the rest, so the mean row is taken exactly.
        mean = np.full((1, len(classes)), len(classes) ** -0.5)
        signs = (signs - signs.mean(1, keepdims=True)) / math.sqrt(self.probes)
        weights = np.zeros((self.probes + 1, matrix.shape[0]))
        np.add.at(weights.T, classes, np.vstack([mean, signs]).T)
        return iter([torch.from_numpy(weights) @ matrix])


def _products(a: Tensor, b: Tensor) -> np.ndarray:
    """The inner products of the input's columns and of the bias columns, in float64."""
    by_column = (a.cpu().double() * b.cpu()).sum(0)
    return np.array([float(by_column[:-1].sum()), float(by_column[-1])])


def _scale_free(*sums: np.ndarray) -> float:
    """√(1 − cosine), from ‖A − B‖², ⟨A, B⟩, ‖A‖² and ‖B‖², each in parts."""
    gap, product, first, second = (float(parts.sum()) for parts in sums)
    cosine = product / (math.sqrt(first) * math.sqrt(second) or 1)
    return math.sqrt(max(1 - cosine, 0)) if gap else 0.0


def group_rows(rows: Sequence[Row], *fields: str) -> dict[tuple[str, ...], list[Row]]:
    """The rows that share each combination of values of `fields`."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[field] for field in fields), []).append(row)
    return groups


def square(tensor: Tensor) -> float:
    """The sum of squares, accumulated in float64."""
    return float(torch.linalg.vector_norm(tensor.cpu(), dtype=torch.float64)) ** 2


def _squares(rows: Tensor) -> np.ndarray:
    """The sums of squares of the input's columns and of the bias column."""
    return np.array([square(rows[:, :-1]), square(rows[:, -1])])


def check_kept_logits(
    study: Study, stage: str, tasks: Mapping[str, Any], models: Mapping[Any, LoadedModel]
) -> None:
    """Refuse results of format 1 whose logits these models no longer give.

    Args:
        models: by their keys in a result's "views". The first one prepares the inputs.
    """
    samples, first = {sample.name: sample for sample in study.samples}, next(iter(models.values()))
    for result in islice(study.unchecked(stage, tasks), _CHECKED_TASKS):
        for name, views in result["views"].items():
            x = first.prepare(samples[name]).x
            for key, model in models.items():
                old, now = views[key][1], partial(logits_now, model)
                check_same_model(study.out, model.name, repr(name), x, old, now)


def read_inputs(
    model: LoadedModel, group: Sequence[Sample]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """name -> x for the samples that can be read, and name -> reason for the others."""
    inputs, failed = {}, {}
    for sample in group:
        try:
            inputs[sample.name] = model.prepare(sample).x
        except KnowmatError as error:
            failed[sample.name] = str(error)
    if not inputs:
        raise InvalidInput(" ".join(failed.values()))
    return inputs, failed


def partners(inputs: Mapping[str, Tensor]) -> dict[str, str]:
    """For each input of a group, the next one, where their matrices have one shape."""
    names = list(inputs)
    others = zip(names, names[1:] + names[:1], strict=True)
    return {a: b for a, b in others if a != b and inputs[a].shape == inputs[b].shape}


def collect(study: Study, found: Mapping[str, Row]) -> tuple[list[Row], list[Sample], list[Any]]:
    """From the results of `Study.input_groups`: rows, the samples read, and their activations."""
    rows: list[Row] = []
    views: Row = {}
    for group, result in enumerate(found.values()):
        study.failed |= result["failed"]
        views |= result["views"]
        rows += [row | {"couple": group} for row in result["rows"]]
    samples = [sample for sample in study.samples if sample.name in views]
    position = {sample.name: i for i, sample in enumerate(samples)}
    rows.sort(key=lambda row: position[row["input"]])
    return rows, samples, [views[sample.name] for sample in samples]


def average(rows: Sequence[Row], field: str, seed: int, per: str | None = None) -> Estimate | None:
    """The mean of a field, or its ratio to the mean of `per`.

    The inputs of a group share their probes and their shuffled pair, so whole groups are
    resampled.
    """
    if not rows:
        return None
    group = np.unique([row["couple"] for row in rows], return_inverse=True)[1]
    above = np.bincount(group, [row[field] for row in rows])
    below = np.bincount(group, [row[per] if per else 1 for row in rows])
    if not below.any():
        return None

    def ratio(picks: np.ndarray, axis: int = -1) -> np.ndarray:
        total = below[picks.astype(int)].sum(axis)
        return above[picks.astype(int)].sum(axis) / np.where(total, total, math.nan)

    return replace(bootstrap(ratio, np.arange(len(above)), seed=seed), n=len(rows))
