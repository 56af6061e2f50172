"""`KnowledgeMatrix`: the lazy C × (d+1) matrix [J·diag(x) | c]."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from knowmat.api import layers, svd
from knowmat.api.between import trace_between
from knowmat.api.columns import column_names, grouped_parts
from knowmat.api.depth import maps_of_inputs
from knowmat.api.groups import Groups
from knowmat.api.heatmap import DepthMaps
from knowmat.api.induced import InducedQuiver, induced_quiver
from knowmat.api.labelled import Labelled
from knowmat.api.slope import Held, Slope
from knowmat.api.traced import Traced
from knowmat.core.arguments import whole
from knowmat.core.classes import Classes, Names, Outputs, choose, top_count
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Key, Part, main_parts, parts_in
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.memory import allocate
from knowmat.core.pytorch import widest
from knowmat.trace.freeze import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import DataArray

_BLOCK_BYTES = 1 << 28
_MOST_NAMED_ROWS = 1 << 15
_OF_THE_MODEL = ("model", "fingerprint", "name")
_OF_OUTPUTS = ("class_names", "label", "output_shape", "at")
_OF_INPUTS = ("preprocessing", "tokens", "columns", "inputs", "time_axis")
_WAYS_OUT = (
    "Choose rows with classes=[...] or classes='top5', sum columns with M.grouped(...), use the "
    "products M @ v and u @ M, or stream the matrix to disk with M.save(path)."
)


@dataclass(frozen=True, eq=False)
class SavedInside:
    """What a matrix with no model knows of the inside of it, for each of its rows.

    Attributes:
        maps: for each input that has a heat map.
    """

    maps: Sequence[DepthMaps]
    biases: dict[str, Tensor]


class KnowledgeMatrix:
    """A model's knowledge matrix at one input. Made by `matrix`, `load` and `open_store`.

    Attributes:
        input: x, in the shape that the model took. Columns follow `input.flatten()`. Several inputs
            are joined, as (1, d). A looked-up integer counts as 1, the entry of its one-hot vector.
        logits: (C,), the model's own outputs for `classes`. Each row sums to its logit.
        classes: the output index of each row.
        rule: how it was frozen, as in `matrix`.
        provenance: where the matrix came from, as JSON values. Saved with it.
    """

    # Makes `ndarray @ M` call `__rmatmul__`; NumPy would otherwise build the whole matrix.
    __array_priority__ = 1000

    def __init__(
        self,
        slope: Slope,
        input: Tensor,
        logits: Tensor,
        bias: Tensor | None,
        classes: Sequence[int],
        rule: str,
        not_germ: str | None = None,
        provenance: Mapping[str, Any] | None = None,
        inside: SavedInside | None = None,
    ) -> None:
        self._slope = slope
        self._inside = inside
        self._not_germ = not_germ
        self.input = input
        self.logits = logits
        if bias is not None:
            self.bias = bias
        self.classes = tuple(classes)
        self.rule = rule
        self.provenance = dict(provenance or {})

    @cached_property
    @leaves_as_found
    def bias(self) -> Tensor:
        """(C,), the last column. Like the rows, it is computed on first use."""
        return traced_of(self, "M.bias").bias()[0]

    @property
    def shape(self) -> tuple[int, int]:
        """(C, d + 1)."""
        return len(self.classes), self.input.numel() + 1

    @property
    def columns(self) -> dict[Key, slice]:
        """The columns of each input, by its position or key. Constants have none."""
        return {part.key: part.columns for part in parts_of(self)}

    @property
    def residual(self) -> float | None:
        """Largest row-sum error so far, relative to the largest logit; None before any row."""
        return self._slope.residual

    @property
    def is_germ(self) -> bool:
        """Whether J is the Jacobian at x. If not, `repr` says why."""
        return self._not_germ is None

    @leaves_as_found
    def dense(self) -> Tensor:
        """The whole matrix, (C, d + 1)."""
        return rows_at(self, torch.arange(self.shape[0]))

    @leaves_as_found
    def rows(self, classes: Classes | str) -> Tensor:
        """The rows of these outputs, (len(classes), d + 1). They are chosen as in `matrix`."""
        return rows_at(self, row_positions(self, classes))

    @leaves_as_found
    def effective(self) -> Tensor:
        """[J | c], (C, d + 1): the matrix before its columns are scaled by the input."""
        return rows_at(self, torch.arange(self.shape[0]), effective=True)

    @leaves_as_found
    def centered(self) -> Tensor:
        """The matrix less its mean row, (C, d + 1)."""
        matrix = self.dense()
        return matrix.sub_(matrix.mean(0))

    @leaves_as_found
    def grouped(self, by: Groups, *, patch: int = 16) -> Tensor:
        """Sums of columns, (C, G + 1), with the bias column last, so rows keep their sums.

        Args:
            by: "pixel" (over channels), "patch" (squares of side `patch`, row by row), "token"
                (over the last axis), or integer labels 0..G-1 that broadcast against the input.
                Of several inputs, a name groups those that it fits.
        """
        labels, names = grouped_parts(by, parts_of(self), self.input, patch)
        count = len(names)
        out = allocate((self.shape[0], count + 1), self.logits, "Choose fewer classes or groups.")
        head, x = self._slope.head(), flat_input(self)
        sums = out[:, :-1] if head is None else out.new_empty(head.shape[1], count)
        first = 0
        for block in self._slope.body():
            for part in block.split(16):
                total = part.new_zeros(len(part), count, dtype=widest(part))
                total.index_add_(1, labels, (part * x).to(total.dtype))
                sums[first : first + len(part)] = total
                first += len(part)
        if head is not None:
            out[:, :-1] = head @ sums
        out[:, -1] = self.bias
        return out

    @leaves_as_found
    def to_pandas(self, by: Groups | None = None) -> "DataFrame":
        """The matrix, or `grouped(by)`, with the names of its classes and columns."""
        return _labelled(self, by).to_pandas()

    @leaves_as_found
    def to_xarray(self) -> "DataArray":
        """The matrix, on the dimensions "class" and "column". It needs xarray."""
        return _labelled(self, None).to_xarray(self.classes, self.logits.cpu().numpy(), self.rule)

    @leaves_as_found
    def matvec(self, v: Any) -> Any:
        """`M @ v`. With `rmatvec` and `rmatmat`, it lets SciPy take M as a linear operator."""
        return self @ v

    @leaves_as_found
    def rmatvec(self, u: Any) -> Any:
        """Mᵀ times a vector, or times each column of a matrix."""
        return self.__rmatmul__(u) if np.ndim(u) == 1 else self.__rmatmul__(u.T).T

    rmatmat = rmatvec

    @leaves_as_found
    def svd(self, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """The `k` largest singular values and their vectors: U (C, k), S (k,) and Vh (k, d + 1).

        They come from products with the matrix, which is never held whole if it has many rows.
        """
        if whole(k, "k", 1) > min(self.shape):
            raise InvalidInput(f"M of shape {self.shape} has {min(self.shape)} singular values.")
        shape = svd.rows_held(k, self.shape[0]), self.shape[1]
        if isinstance(self._slope, Traced):
            self._slope.contributions.room_beside(2 * shape[0] * shape[1] * self.logits.itemsize)
        room = allocate(shape, self.logits, "Choose a smaller k.")
        return svd.largest_triplets(self.__rmatmul__, self.__matmul__, k, self.logits, room)

    @property
    def layers(self) -> tuple[str, ...]:
        """The modules whose output depends on the input, in the order in which they return.

        Names are those of `named_modules()`. A module's second call is "name#2".
        """
        return traced_of(self, "M.layers").trace.layers.names

    @leaves_as_found
    def through(self, *names: str) -> dict[str, Tensor]:
        """Each unit's contribution to each output: {name: (C, *shape of the layer's output)}.

        Args:
            names: from `layers`. "*" matches one level, and "name:input" is a module's first input.
        """
        return layers.through(traced_of(self, "M.through"), names)

    @leaves_as_found
    def heads(self) -> dict[str, Tensor]:
        """Each attention head's contribution: {attention's name: (C, heads, query positions)}."""
        return layers.heads(traced_of(self, "M.heads"))

    @leaves_as_found
    def biases(self, located: bool = False) -> dict[str, Tensor]:
        """The bias column, split by the layer that adds it: {name: (C,)}, summing to `bias`.

        Args:
            located: keep each unit's share, as {name: (C, *shape)}.
        """
        if self._inside is not None and not located:
            return {name: share.clone() for name, share in self._inside.biases.items()}
        what = "M.biases(located=True)" if located else "M.biases"
        return layers.biases(traced_of(self, what, can_be_saved=not located), located)

    @leaves_as_found
    def heatmap(self, classes: Classes | str | None = None) -> Any:
        """Where each output comes from: (C, H, W) at the input's size, (C, tokens) or (C, time).

        It is a weighted mean of the exact contributions at every depth, each scaled to ℓ1 norm 1.
        Several inputs give a dict, with the map of each under its position or key.

        Args:
            classes: output indices, or "top5" and the like. By default all the matrix's rows.
        """
        found = {key: maps.heatmap() for key, maps in maps_by_input(self, classes).items()}
        return found if len(found) > 1 else found.popitem()[1]

    @leaves_as_found
    def between(
        self, start: str | None = None, end: str | None = None, classes: Classes | str | None = None
    ) -> "KnowledgeMatrix":
        """The knowledge matrix from one layer to another. Its rows sum to `end`'s activations.

        Its bias column holds all that does not pass through `start`.

        Args:
            start: the layer whose units are the columns. By default the input.
            end: the layer whose units are the rows. By default this matrix's outputs.
            classes: which of those rows, as flat indices or "top5" and the like.
        """
        traced = traced_of(self, "M.between")
        part = trace_between(traced, start, end)
        about = {key: self.provenance[key] for key in _OF_THE_MODEL if key in self.provenance}
        if end is None:
            classes = self.classes if classes is None else classes
            about |= {key: self.provenance[key] for key in _OF_OUTPUTS if key in self.provenance}
        if start is None:
            about |= {key: self.provenance[key] for key in _OF_INPUTS if key in self.provenance}
        names = outputs_of(self).names if end is None else ()
        options = self.rule, traced.backend, traced.max_memory
        found = lazy_matrix(part, part.x, classes, *options, names)
        found.provenance |= about | {"between": [start, end]}
        return found

    @leaves_as_found
    def quiver(self) -> InducedQuiver:
        """The induced representation, read-only: the model's graph, frozen at the input."""
        return induced_quiver(traced_of(self, "M.quiver"))

    @leaves_as_found
    def save(self, path: str | os.PathLike[str], *, inside: bool = False) -> None:
        """Write the matrix to one file, atomically. `knowmat.load` reads it with no model.

        Args:
            inside: also keep what `heatmap`, `biases` and `plot` need, at two more passes a row.
        """
        from knowmat.store.matrix_file import save

        save(self, path, inside)

    @leaves_as_found
    def plot(
        self,
        classes: Classes | str | None = None,
        *,
        against: int | str | None = None,
        names: Sequence[str] | Mapping[int, str] | None = None,
        labels: Sequence[str] | Mapping[Key, Sequence[str]] | None = None,
        patch: int | None = None,
        columns: bool = False,
        groups: Groups | None = None,
        rate: float | None = None,
    ) -> "Figure":
        """Draw the heat maps of chosen outputs; by default those of the top logits.

        A vector, and a matrix that was saved without its inside, show the input columns. Each of
        several inputs has its own panels.

        Args:
            against: a class whose row is subtracted from each.
            names: the names of the classes.
            labels: the tokens of a text, or the names of a table's columns or of `groups`. For
                several inputs, a dict of those by position or key.
            patch: the side of the squares that an image is summed over.
            columns: draw the matrix's own input columns in place of the heat map.
            groups: draw a bar for each of these sums of columns, given as to `grouped`.
            rate: the samples or frames in a second of a sound, whose last axis is then time.
        """
        from knowmat.report.plot import plot_matrix

        return plot_matrix(
            self,
            classes,
            against=against,
            names=names,
            labels=labels,
            patch=patch,
            columns=columns,
            groups=groups,
            rate=rate,
        )

    @leaves_as_found
    def __matmul__(self, other: Any) -> Any:
        v = self._operand(other, "M @ v", 0, self.shape[1])
        columns = v.reshape(len(v), -1).T
        out = self._slope.push(columns[:, :-1] * flat_input(self)) + columns[:, -1:] * self.bias
        return _like(other, out.T.reshape(-1, *v.shape[1:]))

    @leaves_as_found
    def __rmatmul__(self, other: Any) -> Any:
        u = self._operand(other, "u @ M", -1, self.shape[0])
        rows = u.reshape(-1, u.shape[-1])
        out = torch.cat(
            [self._slope.pull(rows).mul_(flat_input(self)), rows @ self.bias[:, None]], 1
        )
        return _like(other, out.reshape(*u.shape[:-1], -1))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dense().cpu().numpy(), dtype)

    def __repr__(self) -> str:
        germ = "the germ" if self.is_germ else f"not the germ: {self._not_germ}"
        residual = "" if self.residual is None else f", residual {self.residual:.1e}"
        rows, columns = self.shape
        return f"<KnowledgeMatrix {rows} × {columns}, rule={self.rule!r}{residual}, {germ}>"

    @leaves_as_found
    def _repr_html_(self) -> str:
        from knowmat.report.notebook import matrix_html

        return matrix_html(self)

    def _operand(self, other: Any, product: str, axis: int, size: int) -> Tensor:
        tensor = other.detach() if isinstance(other, Tensor) else torch.tensor(np.array(other))
        if tensor.ndim not in (1, 2) or tensor.shape[axis] != size or not tensor.numel():
            raise InvalidInput(
                f"{product} with M of shape {self.shape} needs a vector of {size} numbers or a "
                f"matrix of such vectors, not shape {tuple(tensor.shape)}. The last column of M "
                "is the bias column."
            )
        if tensor.is_complex() or not tensor.isfinite().all():
            raise InvalidInput(f"{product} needs real, finite numbers; check the operand.")
        return tensor.to(self.logits)


def _like(operand: Any, result: Tensor) -> Any:
    return result if isinstance(operand, Tensor) else result.cpu().numpy()


# The internal interface: what knowmat's other packages may ask of a matrix, beyond what users can.


def lazy_matrix(
    frozen: Trace,
    x: Tensor,
    classes: Classes | str | None,
    rule: str,
    backend: str,
    max_memory: int | None,
    names: Names = (),
) -> KnowledgeMatrix:
    """The matrix of a trace that was made at `x`."""
    outputs = Outputs.of(frozen.output, names)
    chosen = choose(classes, frozen.output.numel(), frozen.output.flatten(), outputs)
    slope = Traced(frozen, chosen, backend, max_memory)
    provenance: dict[str, Any] = {"fingerprint": slope.fingerprint}
    if frozen.output.ndim > 2:
        provenance["output_shape"] = list(frozen.output.shape)
    if len(outputs.names) and len(chosen) <= _MOST_NAMED_ROWS:
        named = {str(index): outputs.name_of(index) for index in chosen}
        provenance["class_names"] = {key: name for key, name in named.items() if name is not None}
    # Copies, so that editing an attribute in place cannot reach the self-check.
    return KnowledgeMatrix(
        slope,
        input=x.detach().clone(),
        logits=slope.check.logits[0].clone(),
        bias=None,
        classes=chosen,
        rule=rule,
        not_germ=frozen.not_germ,
        provenance=provenance,
    )


def traced_of(matrix: KnowledgeMatrix, what: str, can_be_saved: bool = False) -> Traced:
    """The matrix's recorded pass, which `what` needs."""
    if isinstance(matrix._slope, Traced):
        return matrix._slope
    fix = "Make it again with knowmat.matrix."
    if can_be_saved:
        fix = "Save it with M.save(path, inside=True), or pass --inside to `knowmat compute`."
    raise InvalidInput(f"{what} looks inside the model, and this matrix has no model. {fix}")


def knows_inside(matrix: KnowledgeMatrix) -> bool:
    """Whether `heatmap` and `biases` can answer."""
    return matrix._inside is not None or isinstance(matrix._slope, Traced)


def maps_by_input(
    matrix: KnowledgeMatrix, classes: Classes | str | None = None
) -> dict[Key, DepthMaps]:
    """What the heat maps of these outputs are made from, for each input that has one."""
    index, parts = row_positions(matrix, classes), parts_of(matrix)
    if matrix._inside is not None:
        found = [maps.rows(index) for maps in matrix._inside.maps]
    else:
        found = maps_of_inputs(traced_of(matrix, "M.heatmap", can_be_saved=True), parts, index)
    return dict(zip((part.key for part in main_parts(matrix_inputs(matrix))), found, strict=True))


def parts_of(matrix: KnowledgeMatrix) -> list[Part]:
    """What its columns stand for. Columns that were stored as sums count as one input."""
    if "groups" in matrix.provenance:
        return parts_in(matrix.provenance | {"inputs": None}, matrix.input.shape)
    return matrix_inputs(matrix)


def matrix_inputs(matrix: KnowledgeMatrix) -> list[Part]:
    """The inputs that had columns when the matrix was made."""
    return parts_in(matrix.provenance, matrix.input.shape)


def outputs_of(matrix: KnowledgeMatrix) -> Outputs:
    """The shape of the model's output, and the names of those outputs that have a row."""
    names = matrix.provenance.get("class_names", {})
    shape = tuple(matrix.provenance.get("output_shape", ()))
    return Outputs(shape, {int(index): name for index, name in names.items()})


def _labelled(matrix: KnowledgeMatrix, by: Groups | None) -> Labelled:
    outputs, parts = outputs_of(matrix), parts_of(matrix)
    rows = [outputs.name_of(index) or f"class {index}" for index in matrix.classes]
    if by is not None:
        names = grouped_parts(by, parts, matrix.input, 16)[1]
        return Labelled(matrix.grouped(by).cpu().numpy(), rows, names)
    unit = matrix.provenance.get("groups", {}).get("by", "column")
    return Labelled(matrix.dense().cpu().numpy(), rows, column_names(parts, unit))


def slope_of(matrix: KnowledgeMatrix) -> Slope:
    return matrix._slope


def why_not_germ(matrix: KnowledgeMatrix) -> str | None:
    return matrix._not_germ


def flat_input(matrix: KnowledgeMatrix) -> Tensor:
    """x as a vector, in the matrix's dtype."""
    return matrix.input.flatten().to(matrix.logits.dtype)


def rows_at(matrix: KnowledgeMatrix, index: Tensor, effective: bool = False) -> Tensor:
    """The rows in these positions, of M or of [J | c]."""
    out = allocate((len(index), matrix.shape[1]), matrix.logits, _WAYS_OUT)
    index = index.to(out.device)
    matrix._slope.rows(index, out[:, :-1], None if effective else flat_input(matrix))
    if "bias" in vars(matrix):
        out[:, -1] = matrix.bias[index]
    else:  # These rows have theirs by now. The whole column might cost a push.
        out[:, -1] = traced_of(matrix, "M.bias").bias(index)[0]
    return out


def row_blocks(matrix: KnowledgeMatrix, effective: bool = False) -> Iterator[Tensor]:
    """The matrix from top to bottom, in blocks of bounded size."""
    step = max(1, _BLOCK_BYTES // (matrix.shape[1] * matrix.logits.element_size()))
    for index in torch.arange(matrix.shape[0]).split(step):
        yield rows_at(matrix, index, effective)


def row_positions(matrix: KnowledgeMatrix, classes: Classes | str | None) -> Tensor:
    """Which row each of these outputs has. "top5" and the like choose among the matrix's rows."""
    if classes is None or top_count(classes) or (isinstance(classes, str) and classes == "all"):
        return torch.tensor(choose(classes, matrix.shape[0], matrix.logits))
    position = {output: row for row, output in enumerate(matrix.classes)}
    wanted = outputs_of(matrix).indices(classes)
    if missing := [output for output in wanted if output not in position]:
        held = ", ".join(map(str, matrix.classes[:8])) + (", ..." if len(position) > 8 else "")
        raise InvalidInput(
            f"This matrix has no row for output {missing[0]}; it holds {len(position)} rows, "
            f"for outputs {held}. Choose among M.classes, or compute it with other classes."
        )
    return torch.tensor([position[output] for output in wanted])


def hold_in_memory(matrix: KnowledgeMatrix) -> None:
    """Compute every row now, and let go of the model."""
    if not isinstance(matrix._slope, Held):
        rows = matrix.effective()
        matrix._slope, matrix.bias = Held(rows[:, :-1], matrix.residual), rows[:, -1].clone()
