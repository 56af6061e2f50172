"""`Recipe`: how `compute` turns an input into the matrix that it stores."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from knowmat.api.batch_matrices import BatchMatrices, batch_matrices
from knowmat.api.columns import grouped_parts, is_by_feature
from knowmat.api.groups import Groups
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.recording import recorded
from knowmat.api.slope import Held
from knowmat.core.arguments import check_options
from knowmat.core.class_names import class_names_of
from knowmat.core.errors import InvalidInput, StoreError, TooLarge
from knowmat.core.given import Inputs, Key
from knowmat.core.hashing import digest_tensors
from knowmat.core.memory import readable
from knowmat.core.outputs import Model, Position
from knowmat.core.records import About, Columns, Grouping, Readout
from knowmat.core.sample import Sample
from knowmat.core.text import json_values
from knowmat.inside.source import SavedInside
from knowmat.models import LoadedModel, Prepared
from knowmat.runs.baseline import placed
from knowmat.runs.store_baseline import StoreBaseline
from knowmat.store.inside_file import inside_size
from knowmat.store.manifest import Manifest
from knowmat.store.matrix_file import KIND, stored_size

MAX_MATRIX_BYTES = 10**12
BUNDLE_BYTES = 1 << 24
WAYS_OUT = (
    "Keep fewer rows with --classes top5, sum columns with --group pixel, patch or token, or "
    "halve the size with --half (classes=, group= and half= in Python)."
)


@dataclass(frozen=True)
class Recipe:
    """The options of `compute` that apply to each matrix."""

    classes: list[Any] | str | None
    rule: str
    group: Groups | None
    patch: int
    half: bool
    layout: str | None = None
    backend: str = "auto"
    max_memory: int | None = None
    inside: bool = False
    hold: tuple[Key, ...] = ()
    at: Position | None = None
    inputs: int = 1  # How many the run has, which counts towards the choice of back end.
    baseline: StoreBaseline | None = None

    def __post_init__(self) -> None:
        is_unknown = isinstance(self.group, str) and self.group not in ("pixel", "patch", "token")
        if is_unknown or is_by_feature(self.group):
            raise InvalidInput(f"group is 'pixel', 'patch' or 'token', not {self.group!r}.")

    def settings(self) -> dict[str, Any]:
        """What the stored values depend on, beyond rounding."""
        group: Any = self.group
        if group is not None and not isinstance(group, str):
            group = f"labels {digest_tensors(torch.as_tensor(group).long())}"
        patch = {"patch": self.patch} if group == "patch" else {}
        classes = "all" if self.classes is None else self.classes
        stored = {"half": self.half, "inside": True} if self.inside else {"half": self.half}
        settings = {"rule": self.rule, "classes": classes, "group": group, **patch, **stored}
        baseline = self.baseline and self.baseline.setting()
        optional = {"hold": self.hold or None, "at": self.at, "baseline": baseline}
        return json_values(settings | {k: v for k, v in optional.items() if v is not None})

    def check_inside(self, folder: Path) -> None:
        """Refuse a store whose matrices would differ in whether they keep their inside."""
        held = Manifest.read(folder)
        if held is None or held.kind != KIND or ("inside" in held.settings) == self.inside:
            return
        was, fix = ("without", "Leave it out") if self.inside else ("with", "Give it again")
        raise StoreError(
            f"{folder} was computed {was} --inside (inside=True in Python). Nothing was "
            f"overwritten. {fix} to resume, or choose another folder."
        )

    @property
    def needs_texts(self) -> bool:
        """Whether each input's baseline is made from its text, by `for_sample`."""
        return self.baseline is not None and self.baseline.is_text

    def for_sample(self, model: LoadedModel, sample: Sample, inputs: Inputs) -> "Recipe":
        """The recipe for one sample, which was prepared as `inputs`."""
        baseline = self.baseline and self.baseline.for_sample(model, sample, inputs)
        return replace(self, baseline=baseline)

    def trace(
        self, model: LoadedModel, sample: Prepared, fast: Model | None = None
    ) -> KnowledgeMatrix:
        """The sample's whole matrix, with no row computed yet. `fast` stands in for the module."""
        matrix = self._matrix(model, sample.inputs, self.classes, fast)
        if (size := self._matrix_size(matrix)) > MAX_MATRIX_BYTES:
            rows, columns = matrix.shape
            raise TooLarge(
                f"A matrix of {rows:,} × {columns:,} takes {readable(size)}; the limit for one "
                f"result is {readable(MAX_MATRIX_BYTES)}. {WAYS_OUT}"
            )
        # Where the outputs have positions, the matrix's own names hold those.
        named = None if matrix.about.outputs.shape else matrix.classes
        about = matrix.about | model.about(named) | sample.about
        return matrix.replaced(about=about | self._words())

    @property
    def stores_as_computed(self) -> bool:
        """Whether the matrices of `together` go to the disk unchanged, with one baseline."""
        is_shared = self.baseline is None or self.baseline.is_shared
        return is_shared and self.group is None and not self.half

    def together(
        self, model: LoadedModel, batch: Tensor, fast: Model | None = None
    ) -> BatchMatrices:
        """The whole matrices of samples of one shape, in one vectorised pass."""
        options = self.classes, self.rule, self.backend, self.max_memory
        return batch_matrices(
            model.module if fast is None else fast, batch, *options, self._baseline(model)
        )

    def abouts(self, model: LoadedModel, batch: BatchMatrices) -> list[About]:
        """What each matrix of `together` records, apart from what its sample knows."""
        about = cache(lambda classes: batch.about | model.about(classes) | self._words())
        return [about(tuple(classes)) for classes in batch.done.classes.tolist()]

    def again(self, model: LoadedModel, x: Inputs, classes: Sequence[int]) -> KnowledgeMatrix:
        """Some rows of a finished input's matrix as they would be stored now."""
        return self._summed(self._matrix(model, x, classes))

    def logits(self, model: LoadedModel, x: Inputs, classes: Sequence[int]) -> Tensor:
        with warnings.catch_warnings(action="ignore"):
            return self._matrix(model, x, classes).logits

    def stored_size(self, matrix: KnowledgeMatrix) -> int:
        """The bytes that the result takes in a file."""
        return self._matrix_size(matrix) + (inside_size(matrix) if self.inside else 0)

    def to_store(self, matrix: KnowledgeMatrix) -> KnowledgeMatrix:
        """The matrix as it is stored: summed by group, and with its inside, if those are asked."""
        stored = self._summed(matrix)
        if not self.inside or matrix.inside is None:
            return stored.replaced(inside=None)
        maps = matrix.inside.maps(torch.arange(matrix.shape[0]))
        return stored.replaced(inside=SavedInside(maps, matrix.inside.biases()))

    def _matrix(
        self, model: LoadedModel, x: Inputs, classes: Any, fast: Model | None = None
    ) -> KnowledgeMatrix:
        max_memory = check_options(model.module, classes, self.rule, self.max_memory)
        options = self.rule, self.hold, self.at, self.backend
        module = model.module if fast is None else fast
        recording = recorded(module, x, *options, self._baseline(model))
        names = class_names_of(model.module, classes)
        return recording.matrix(classes, names, self.backend, max_memory, self.inputs)

    def _baseline(self, model: LoadedModel) -> Any:
        return None if self.baseline is None else placed(model, self.baseline.value)

    def _words(self) -> About:
        return About(readout=Readout(baseline=self.baseline.words if self.baseline else None))

    def _matrix_size(self, matrix: KnowledgeMatrix) -> int:
        if self.group is None:
            return stored_size(matrix, self.half, factored=not is_small(matrix))
        groups = math.prod(self._group_shape(matrix))
        rows, width = matrix.shape[0], matrix.logits.element_size()
        return rows * groups * (2 if self.half else width) + (groups + 5 * rows) * width

    def _summed(self, matrix: KnowledgeMatrix) -> KnowledgeMatrix:
        """The matrix with its columns summed by group. Its input is a one for each group."""
        if self.group is None:
            return matrix
        sums = matrix.grouped(self.group, patch=self.patch)[:, :-1]
        by = self.group if isinstance(self.group, str) else "labels"
        names = None
        if _has_parts(matrix):  # Each input has groups of its own kind, which only names can tell.
            names = tuple(grouped_parts(self.group, matrix, self.patch)[1])
        groups = Grouping(
            by,
            tuple(matrix.input.shape),
            patch=self.patch if by == "patch" else None,
            labels=self.settings()["group"].split()[-1] if by == "labels" else None,
            baseline=None if matrix.baseline is None else digest_tensors(matrix.baseline),
            background=matrix.has_background or None,
        )
        return matrix.replaced(
            slope=Held(sums, matrix.residual),
            input=sums.new_ones(self._group_shape(matrix)),
            bias=matrix.bias,
            not_germ=matrix.not_germ or f"its columns are sums by {by}",
            about=matrix.about | About(Columns(names=names, groups=groups)),
            inside=None,
            baseline=None,
        )

    def _group_shape(self, matrix: KnowledgeMatrix) -> tuple[int, ...]:
        assert self.group is not None
        x = matrix.input
        count = len(grouped_parts(self.group, matrix, self.patch)[1])
        if not isinstance(self.group, str) or _has_parts(matrix):
            return 1, count
        if self.group == "token":
            if x.ndim != 3:
                raise InvalidInput(
                    f"An input of shape {tuple(x.shape)} has no tokens to group by. For an image, "
                    "group by 'pixel' or 'patch'."
                )
            return *x.shape[:-1], 1
        side = self.patch if self.group == "patch" else 1
        return 1, 1, *(math.ceil(length / side) for length in x.shape[2:])


def _has_parts(matrix: KnowledgeMatrix) -> bool:
    parts = matrix.parts
    return len(parts) > 1 or parts[0].ids is not None


def in_memory(matrix: KnowledgeMatrix) -> KnowledgeMatrix:
    """The matrix with every row computed. One from `to_store` then holds nothing of its model."""
    if isinstance(matrix.slope, Held):
        return matrix
    rows = matrix.rows_at(torch.arange(matrix.shape[0]), effective=True)
    return matrix.replaced(slope=Held(rows[:, :-1], matrix.residual), bias=rows[:, -1].clone())


def dense_size(matrix: KnowledgeMatrix) -> int:
    return math.prod(matrix.shape) * matrix.logits.element_size()


def background_count(matrix: KnowledgeMatrix) -> int:
    """How many matrices this one is the mean of."""
    return 1 if matrix.baseline is None else matrix.baseline.numel() // matrix.input.numel()


def is_small(matrix: KnowledgeMatrix) -> bool:
    """Whether it is computed whole and shares a file. Any other streams to a file of its own."""
    return 2 * dense_size(matrix) <= BUNDLE_BYTES
