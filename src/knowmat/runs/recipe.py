"""`Recipe`: how `compute` turns an input into the matrix that it stores."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from knowmat.api import functions
from knowmat.api.groups import Groups, group_columns
from knowmat.api.matrix import KnowledgeMatrix, SavedInside, maps_by_depth, slope_of, why_not_germ
from knowmat.api.slope import Held
from knowmat.core.errors import InvalidInput, StoreError, TooLarge
from knowmat.core.hashing import digest_tensors
from knowmat.core.memory import readable
from knowmat.models import LoadedModel, Prepared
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

    classes: list[int] | str | None
    rule: str
    group: Groups | None
    patch: int
    half: bool
    layout: str | None = None
    backend: str = "auto"
    max_memory: int | None = None
    inside: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.classes, str) and not re.fullmatch(r"all|top[1-9]\d*", self.classes):
            raise InvalidInput(
                f"classes is 'all', 'top5' and the like, or output indices, not {self.classes!r}."
            )
        if isinstance(self.group, str) and self.group not in ("pixel", "patch", "token"):
            raise InvalidInput(f"group is 'pixel', 'patch' or 'token', not {self.group!r}.")

    def settings(self) -> dict[str, Any]:
        """What the stored values depend on, beyond rounding."""
        group: Any = self.group
        if group is not None and not isinstance(group, str):
            group = f"labels {digest_tensors(torch.as_tensor(group).long())}"
        patch = {"patch": self.patch} if group == "patch" else {}
        classes = "all" if self.classes is None else self.classes
        stored = {"half": self.half, "inside": True} if self.inside else {"half": self.half}
        return {"rule": self.rule, "classes": classes, "group": group, **patch, **stored}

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

    def trace(self, model: LoadedModel, sample: Prepared) -> KnowledgeMatrix:
        """The sample's whole matrix, with no row computed yet."""
        matrix = functions.matrix(model.module, sample.x, classes=self.classes, **self._engine)
        if (size := self._matrix_size(matrix)) > MAX_MATRIX_BYTES:
            rows, columns = matrix.shape
            raise TooLarge(
                f"A matrix of {rows:,} × {columns:,} takes {readable(size)}; the limit for one "
                f"result is {readable(MAX_MATRIX_BYTES)}. {WAYS_OUT}"
            )
        matrix.provenance |= model.provenance(matrix.classes) | sample.provenance
        return matrix

    def together(self, model: LoadedModel, samples: Sequence[Prepared]) -> list[KnowledgeMatrix]:
        """The whole matrices of samples of one shape, in one vectorised pass."""
        assert not isinstance(self.classes, str)
        batch = torch.cat([sample.x for sample in samples])
        matrices = functions.batch_matrices(model.module, batch, self.classes, **self._engine)
        shared = model.provenance(matrices[0].classes)
        for matrix, sample in zip(matrices, samples, strict=True):
            matrix.provenance |= shared | sample.provenance
        return matrices

    def again(self, model: LoadedModel, x: Tensor, classes: Sequence[int]) -> KnowledgeMatrix:
        """Some rows of a finished input's matrix as they would be stored now."""
        return self._summed(functions.matrix(model.module, x, classes=classes, **self._engine))

    def logits(self, model: LoadedModel, x: Tensor, classes: Sequence[int]) -> Tensor:
        with warnings.catch_warnings(action="ignore"):
            return functions.matrix(model.module, x, classes=classes, **self._engine).logits

    def stored_size(self, matrix: KnowledgeMatrix) -> int:
        """The bytes that the result takes in a file."""
        return self._matrix_size(matrix) + (inside_size(matrix) if self.inside else 0)

    def to_store(self, matrix: KnowledgeMatrix) -> KnowledgeMatrix:
        """The matrix as it is stored: summed by group, and with its inside, if those are asked."""
        stored = self._summed(matrix)
        if not self.inside:
            return stored
        return KnowledgeMatrix(
            slope_of(stored),
            input=stored.input,
            logits=stored.logits,
            bias=stored.bias,
            classes=stored.classes,
            rule=stored.rule,
            not_germ=why_not_germ(stored),
            provenance=stored.provenance,
            inside=SavedInside(maps_by_depth(matrix), matrix.biases()),
        )

    def _matrix_size(self, matrix: KnowledgeMatrix) -> int:
        if self.group is None:
            return stored_size(matrix, self.half, factored=not is_small(matrix))
        groups = math.prod(self._group_shape(matrix.input))
        rows, width = matrix.shape[0], matrix.bias.element_size()
        return rows * groups * (2 if self.half else width) + (groups + 5 * rows) * width

    def _summed(self, matrix: KnowledgeMatrix) -> KnowledgeMatrix:
        """The matrix with its columns summed by group. Its input is a one for each group."""
        if self.group is None:
            return matrix
        sums = matrix.grouped(self.group, patch=self.patch)[:, :-1]
        by = self.group if isinstance(self.group, str) else "labels"
        groups: dict[str, Any] = {"by": by, "shape": list(matrix.input.shape)}
        if by == "patch":
            groups["patch"] = self.patch
        if by == "labels":
            groups["labels"] = self.settings()["group"].split()[-1]
        return KnowledgeMatrix(
            Held(sums, matrix.residual),
            input=sums.new_ones(self._group_shape(matrix.input)),
            logits=matrix.logits,
            bias=matrix.bias,
            classes=matrix.classes,
            rule=matrix.rule,
            not_germ=why_not_germ(matrix) or f"its columns are sums by {by}",
            provenance=matrix.provenance | {"groups": groups},
        )

    @property
    def _engine(self) -> dict[str, Any]:
        return {"rule": self.rule, "backend": self.backend, "max_memory": self.max_memory}

    def _group_shape(self, x: Tensor) -> tuple[int, ...]:
        assert self.group is not None
        _, count = group_columns(self.group, x, self.patch)
        if not isinstance(self.group, str):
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


def dense_size(matrix: KnowledgeMatrix) -> int:
    return math.prod(matrix.shape) * matrix.bias.element_size()


def is_small(matrix: KnowledgeMatrix) -> bool:
    """Whether it is computed whole and shares a file. Any other streams to a file of its own."""
    return 2 * dense_size(matrix) <= BUNDLE_BYTES
