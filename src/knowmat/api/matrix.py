"""`KnowledgeMatrix`: the lazy C × (d+1) matrix [J·diag(x) | c]."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from knowmat.api import svd
from knowmat.api.background import Background, MeanSlope
from knowmat.api.columns import grouped_parts
from knowmat.api.groups import Groups
from knowmat.api.labelled import Labelled
from knowmat.api.slope import Slope
from knowmat.contract.traced import Traced
from knowmat.core.arguments import whole
from knowmat.core.baseline import as_kept
from knowmat.core.classes import Classes, Names, Outputs, choose, top_count
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Key, Part, integer_columns
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.memory import allocate
from knowmat.core.pytorch import widest
from knowmat.core.records import About, Origin, Readout
from knowmat.inside.between import trace_between
from knowmat.inside.induced import InducedQuiver, induced_quiver
from knowmat.inside.layers import BiasReader, HeadReader, LayerReader
from knowmat.inside.source import Inside, TracedInside
from knowmat.trace.result import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import DataArray

_BLOCK_BYTES = 1 << 28
_MOST_NAMED_ROWS = 1 << 15
_WAYS_OUT = (
    "Choose rows with classes=[...] or classes='top5', sum columns with M.grouped(...), use the "
    "products M @ v and u @ M, or stream the matrix to disk with M.save(path)."
)


class KnowledgeMatrix:
    """A model's knowledge matrix at one input. Made by `matrix`, `load` and `open_store`.

    Attributes:
        input: x, in the shape that the model took. Columns follow `input.flatten()`. Several inputs
            are joined, as (1, d). A looked-up integer counts as 1, the entry of its one-hot vector.
        logits: (C,), the model's own outputs for `classes`. Each row sums to its logit.
        classes: the output index of each row.
        rule: how it was frozen, as in `matrix`. With a baseline it is "secant".
        baseline: what it is measured from, if anything: in the shape of `input`, or a batch of
            such inputs for a background. A looked-up integer is its own id here.
    """

    # Makes `ndarray @ M` call `__rmatmul__`; NumPy would otherwise build the whole matrix.
    __array_priority__ = 1000

    def __init__(
        self,
        slope: Slope,
        input: Tensor,
        logits: Tensor,
        bias: Tensor | Callable[[Tensor | slice], Tensor],
        classes: Sequence[int],
        rule: str,
        not_germ: str | None = None,
        about: About | None = None,
        inside: Inside | None = None,
        baseline: Tensor | None = None,
    ) -> None:
        self.baseline = baseline
        self.input, self.logits, self.classes, self.rule = input, logits, tuple(classes), rule
        # These are among `INTERNAL_MEMBERS`, in core/about.py.
        self.slope, self.inside, self.not_germ = slope, inside, not_germ
        self._bias, self._about = bias, about or About()

    @cached_property
    @leaves_as_found
    def bias(self) -> Tensor:
        """(C,), the last column, computed on first use. With a baseline, the outputs there."""
        return self._bias if isinstance(self._bias, Tensor) else self._bias(slice(None))

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """Where the matrix came from, as JSON values. It is saved, with whatever you add to it."""
        return copy.deepcopy(self._about.provenance())

    @property
    def shape(self) -> tuple[int, int]:
        """(C, d + 1)."""
        return len(self.classes), self.input.numel() + 1

    @property
    def columns(self) -> dict[Key, slice]:
        """The columns of each input, by its position or key. Constants have none."""
        return {part.key: part.columns for part in self.parts}

    @property
    def residual(self) -> float | None:
        """Largest row-sum error so far, relative to the largest logit; None before any row."""
        return self.slope.residual

    @property
    def is_germ(self) -> bool:
        """Whether J is the Jacobian at x. If not, `repr` says why."""
        return self.not_germ is None

    @leaves_as_found
    def dense(self) -> Tensor:
        """The whole matrix, (C, d + 1)."""
        return self.rows_at(torch.arange(self.shape[0]))

    @leaves_as_found
    def rows(self, classes: Classes | str) -> Tensor:
        """The rows of these outputs, (len(classes), d + 1). They are chosen as in `matrix`."""
        return self.rows_at(self.positions(classes))

    @leaves_as_found
    def effective(self) -> Tensor:
        """[J | c], (C, d + 1): the matrix before its columns are scaled by x, or by x − b."""
        self._refuse_background("M.effective")
        return self.rows_at(torch.arange(self.shape[0]), effective=True)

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
                Of several inputs, a name groups those that it fits. For a table, "feature" sums
                one-hot columns, "column" keeps them apart, and a mapping names each sum's columns.
        """
        labels, names = grouped_parts(by, self, patch)
        count = len(names)
        out = allocate((self.shape[0], count + 1), self.logits, "Choose fewer classes or groups.")
        head, x = self.slope.head(), self.x
        sums = out[:, :-1] if head is None else out.new_empty(head.shape[1], count)
        first = 0
        for block in self.slope.body():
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
        return self._labelled(by).to_pandas()

    @leaves_as_found
    def to_xarray(self) -> "DataArray":
        """The matrix, on the dimensions "class" and "column". It needs xarray."""
        return self._labelled(None).to_xarray(self.classes, self.logits.cpu().numpy(), self.rule)

    @leaves_as_found
    def to_shap(self, by: Groups | None = None, classes: Classes | str | None = None) -> Any:
        """The matrix, or `grouped(by)`, as a `shap.Explanation` for SHAP's plots. It needs shap.

        Args:
            classes: the outputs, chosen as in `rows`. By default all the matrix's rows.
        """
        from knowmat.api.to_shap import shap_explanation

        chosen = [self.classes[row] for row in self.positions(classes).tolist()]
        return shap_explanation([self], by, chosen)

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
        if self.inside and self.inside.traced:
            self.inside.traced.contributions.room_beside(
                2 * shape[0] * shape[1] * self.logits.itemsize
            )
        room = allocate(shape, self.logits, "Choose a smaller k.")
        return svd.largest_triplets(self.__rmatmul__, self.__matmul__, k, self.logits, room)

    @property
    def layers(self) -> tuple[str, ...]:
        """The modules whose output depends on the input, in the order in which they return.

        Names are those of `named_modules()`. A module's second call is "name#2".
        """
        return self._recorded("M.layers").traced.trace.layers.names

    @leaves_as_found
    def through(self, *names: str) -> dict[str, Tensor]:
        """Each unit's contribution to each output: {name: (C, *shape of the layer's output)}.

        Args:
            names: from `layers`. "*" matches one level, and "name:input" is a module's first input.
        """
        inside = self._recorded("M.through")
        if not names:
            raise InvalidInput(
                "Name at least one layer. M.layers lists them, and '*' matches a level."
            )
        return inside.read(LayerReader, names)

    @leaves_as_found
    def heads(self) -> dict[str, Tensor]:
        """Each attention head's contribution: {attention's name: (C, heads, query positions)}."""
        return self._recorded("M.heads").read(HeadReader)

    @leaves_as_found
    def biases(self, located: bool = False) -> dict[str, Tensor]:
        """The bias column, split by the layer that adds it: {name: (C,)}, summing to `bias`.

        Args:
            located: keep each unit's share, as {name: (C, *shape)}.
        """
        if located:
            return self._recorded("M.biases(located=True)").read(BiasReader, located)
        return self._inside("M.biases").biases()

    @leaves_as_found
    def heatmap(self, classes: Classes | str | None = None) -> Any:
        """Where each output comes from: (C, H, W) at the input's size, (C, tokens) or (C, time).

        It is a weighted mean of the exact contributions at every depth, each scaled to ℓ1 norm 1.
        With a baseline it is their plain mean, in the output's units, and sums to Ψ(x) − Ψ(b).
        Several inputs give a dict, with the map of each under its position or key.

        Args:
            classes: output indices, or "top5" and the like. By default all the matrix's rows.
        """
        maps = self._inside("M.heatmap").maps(self.positions(classes))
        inputs = self.about.columns.mapped(self.input.shape)
        found = {part.key: own.heatmap() for part, own in zip(inputs, maps, strict=True)}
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
        inside, own = self._recorded("M.between"), self.about
        traced, names = inside.traced, own.outputs.names if end is None else ()
        part = trace_between(traced, start, end)
        about = About(origin=replace(own.origin, label=None, between=(start, end)))
        about |= About(readout=Readout(baseline=own.readout.baseline))
        if start is None:
            about |= About(columns=own.columns)
        if end is None:
            classes = self.classes if classes is None else classes
            readout, label = Readout(at=own.readout.at), Origin(label=own.origin.label)
            about |= About(outputs=own.outputs, readout=readout, origin=label)
        options = self.rule, traced.backend, traced.max_memory, names, about, 1
        if part.ends is None:
            return lazy_matrix(part, part.x, classes, *options)

        def others() -> Iterator[Trace]:
            return (trace_between(t, start, end) for t in islice(inside.recordings(), 1, None))

        x, baseline = self.input, self.baseline
        if start is not None:
            stack = torch.stack([each.ends[1] for each in chain([part], others()) if each.ends])
            x, baseline = part.ends[0], as_kept(stack, part.x)
        background = Background(others) if self.has_background else None
        return lazy_matrix(part, x, classes, *options, baseline, background)

    @leaves_as_found
    def quiver(self) -> InducedQuiver:
        """The induced representation, read-only: the model's graph, frozen at the input."""
        self._refuse_background("M.quiver")
        return induced_quiver(self._recorded("M.quiver").traced)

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
        from knowmat.explain.matrices import plot_matrix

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
        out = self.slope.push(columns[:, :-1] * self.x) + columns[:, -1:] * self.bias
        return _like(other, out.T.reshape(-1, *v.shape[1:]))

    @leaves_as_found
    def __rmatmul__(self, other: Any) -> Any:
        u = self._operand(other, "u @ M", -1, self.shape[0])
        rows = u.reshape(-1, u.shape[-1])
        out = torch.cat([self.slope.pull(rows).mul_(self.x), rows @ self.bias[:, None]], 1)
        return _like(other, out.reshape(*u.shape[:-1], -1))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dense().cpu().numpy(), dtype)

    def __repr__(self) -> str:
        germ = "the germ" if self.is_germ else f"not the germ: {self.not_germ}"
        residual = "" if self.residual is None else f", residual {self.residual:.1e}"
        rows, columns = self.shape
        return f"<KnowledgeMatrix {rows} × {columns}, rule={self.rule!r}{residual}, {germ}>"

    @leaves_as_found
    def _repr_html_(self) -> str:
        from knowmat.explain.matrices import matrix_html

        return matrix_html(self)

    @property
    def about(self) -> About:
        """The records behind `provenance`. Once a user has that, it is what counts."""
        return About.of(self.provenance) if "provenance" in vars(self) else self._about

    @property
    def parts(self) -> list[Part]:
        return self.about.columns.parts(self.input.shape)

    @property
    def x(self) -> Tensor:
        """What the slope's columns are multiplied by: the input, or its change, as a vector."""
        x = self.input.flatten().to(self.logits.dtype)
        if self.baseline is None:
            return x
        if self.has_background:
            return torch.ones_like(x)
        return (x - self.baseline.flatten().to(x)).masked_fill_(integer_columns(self.parts, x), 1)

    @property
    def has_background(self) -> bool:
        return self.baseline is not None and self.baseline.numel() > self.input.numel()

    def positions(self, classes: Classes | str | None) -> Tensor:
        """Which row each of these outputs has. "top5" and the like choose among the rows."""
        if classes is None or top_count(classes) or (isinstance(classes, str) and classes == "all"):
            return torch.tensor(choose(classes, self.shape[0], self.logits))
        position = {output: row for row, output in enumerate(self.classes)}
        wanted = self.about.outputs.indices(classes)
        if missing := [output for output in wanted if output not in position]:
            held = ", ".join(map(str, self.classes[:8])) + (", ..." if len(position) > 8 else "")
            raise InvalidInput(
                f"This matrix has no row for output {missing[0]}; it holds {len(position)} rows, "
                f"for outputs {held}. Choose among M.classes, or compute it with other classes."
            )
        return torch.tensor([position[output] for output in wanted])

    def rows_at(self, index: Tensor, effective: bool = False) -> Tensor:
        """The rows in these positions, of M or of [J | c]."""
        out = allocate((len(index), self.shape[1]), self.logits, _WAYS_OUT)
        index = index.to(out.device)
        self.slope.rows(index, out[:, :-1], None if effective else self.x)
        # These rows have their biases by now. The whole column might cost a push.
        is_known = isinstance(self._bias, Tensor) or "bias" in vars(self)
        out[:, -1] = self.bias[index] if is_known else self._bias(index)  # type: ignore[operator]
        return out

    def blocks(self, effective: bool = False) -> Iterator[Tensor]:
        """The matrix from top to bottom, in blocks of bounded size."""
        step = max(1, _BLOCK_BYTES // (self.shape[1] * self.logits.element_size()))
        for index in torch.arange(self.shape[0]).split(step):
            yield self.rows_at(index, effective)

    def replaced(self, **changes: Any) -> "KnowledgeMatrix":
        """Another matrix, with these of the constructor's arguments in place of this one's."""
        names = "slope", "input", "logits", "classes", "rule", "not_germ", "about", "inside"
        own: dict[str, Any] = {name: getattr(self, name) for name in names}
        return KnowledgeMatrix(**{**own, "bias": self._bias, "baseline": self.baseline, **changes})

    def _refuse_background(self, what: str) -> None:
        if self.has_background:
            raise InvalidInput(
                f"{what} has no meaning for a background, where each baseline has slopes of its "
                "own. Make the matrix with one baseline."
            )

    def _inside(self, what: str) -> Inside:
        if self.inside is None:
            raise InvalidInput(
                f"{what} looks inside the model, and this matrix has no model. Save it with "
                "M.save(path, inside=True), or pass --inside to `knowmat compute`."
            )
        return self.inside

    def _recorded(self, what: str) -> TracedInside:
        if not isinstance(self.inside, TracedInside):
            raise InvalidInput(
                f"{what} looks inside the model, and this matrix has no model. Make it again with "
                "knowmat.matrix."
            )
        return self.inside

    def _labelled(self, by: Groups | None) -> Labelled:
        entries = self.dense() if by is None else self.grouped(by)
        return Labelled.of(self, entries.cpu().numpy(), by)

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


def lazy_matrix(
    frozen: Trace,
    x: Tensor,
    classes: Classes | str | None,
    rule: str,
    backend: str,
    max_memory: int | None,
    names: Names,
    about: About,
    repeats: int = 1,
    baseline: Tensor | None = None,
    background: Background | None = None,
) -> KnowledgeMatrix:
    """The matrix of a trace that was made at `x`. `about` adds to what the trace itself tells."""
    outputs = Outputs.of(frozen.output, names)
    chosen = choose(classes, frozen.output.numel(), frozen.output.flatten(), outputs)
    slope = Traced(frozen, chosen, backend, max_memory, repeats=repeats)
    named = {}
    if len(outputs.names) and len(chosen) <= _MOST_NAMED_ROWS:
        named = {index: name for index in chosen if (name := outputs.name_of(index)) is not None}
    own = Outputs(outputs.shape if frozen.output.ndim > 2 else (), named)
    mean = None if background is None else MeanSlope(slope, background)
    # Copies, so that editing an attribute in place cannot reach the self-check.
    return KnowledgeMatrix(
        mean or slope,
        input=x.detach().clone(),
        logits=slope.check.logits[0].clone(),
        bias=(mean or slope).row_biases,
        classes=chosen,
        rule=rule,
        not_germ=frozen.not_germ,
        about=About(outputs=own, origin=Origin(fingerprint=slope.fingerprint)) | about,
        inside=TracedInside(slope, about.columns.given(x.shape), mean.recordings if mean else None),
        baseline=baseline,
    )
