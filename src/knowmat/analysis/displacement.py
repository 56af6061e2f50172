"""How far a knowledge matrix moved, and how much of that the logits show."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from knowmat.analysis.arguments import check_seed
from knowmat.analysis.baselines import MeasuredFrom
from knowmat.analysis.difference import Difference
from knowmat.analysis.estimate import estimate
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.pytorch import exact
from knowmat.core.records import Columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Two computations of one matrix differ by a few roundings, relative to its norm.
_ROUNDINGS = 32


@dataclass(frozen=True, eq=False, repr=False)
class Displacement:
    """Norms of Mb − Ma, which has shape C × (d + 1).

    Attributes:
        d_matrix: its Frobenius norm.
        d_logits: the Euclidean distance between the logits.
        visible: the norm of its part with constant rows, d_logits / √(d + 1).
        invisible: the norm of the orthogonal rest, whose rows sum to zero.
        coherence: (d_logits / d_matrix)². NaN where the matrix moved by no more than rounding.
        rms: d_matrix / √(C·(d + 1)).
        interval: 95% limits for d_matrix. Both equal it where it is exact.
    """

    d_matrix: float
    d_logits: float
    visible: float
    invisible: float
    coherence: float
    rms: float
    interval: tuple[float, float]
    _columns: Tensor
    _input: Tensor
    _about: Columns

    def plot(self) -> "Figure":
        """Draw where the matrix moved: the norm of each pixel's, token's or feature's columns."""
        from knowmat.report.matrix_plot import plot_displacement

        return plot_displacement(self._columns, self._input, self._about)

    def __repr__(self) -> str:
        low, high = self.interval
        spread = "" if low == high else f" (95% interval {low:.4g} to {high:.4g})"
        coherence = f"{self.coherence:.3g}"
        if math.isnan(self.coherence):
            coherence = "undefined: the matrix did not move beyond rounding"
        return (
            f"<Displacement d_matrix {self.d_matrix:.4g}{spread}, d_logits {self.d_logits:.4g}, "
            f"coherence {coherence}>"
        )


@leaves_as_found
def displacement(
    Ma: KnowledgeMatrix, Mb: KnowledgeMatrix, rtol: float | None = None, seed: int = 0
) -> Displacement:
    """Measure Mb − Ma, for one model at two inputs or two models at one, holding neither matrix.

    Args:
        Ma, Mb: matrices of one shape, with the same classes, rule and baseline.
        rtol: estimate d_matrix until its 95% interval is within this fraction of it. By default,
            and wherever estimating would not be cheaper, the result is exact.
        seed: of the estimate's random probes.
    """
    _check_pair(Ma, Mb)
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 1e-12 < float(rtol) < 1):
        raise InvalidInput(
            f"rtol is a fraction between 0 and 1, such as 0.02, not {rtol!r}. Leave it out for "
            "the exact distance."
        )
    seed = check_seed(seed)
    with exact(Ma.bias.device):
        logits_a, logits_b, bias_a, bias_b = (
            vector.cpu().double() for vector in (Ma.logits, Mb.logits, Ma.bias, Mb.bias)
        )
        bias = (bias_b - bias_a).square().sum()
        difference, known = Difference(Ma, Mb), float(bias)
        found = difference.exact() if rtol is None else estimate(difference, known, rtol, seed)
        squares = torch.cat([found.columns.cpu().double(), bias[None]])

    rows, columns = Ma.shape
    d_matrix, d_logits = math.sqrt(squares.sum()), float((logits_b - logits_a).norm())
    visible = d_logits / math.sqrt(columns)
    low, high = (math.sqrt(known + end) for end in found.interval or (0, 0))
    moved = d_matrix > max(map(_rounding, (Ma, Mb))) * math.sqrt(found.size + bias_a.square().sum())
    return Displacement(
        d_matrix=d_matrix,
        d_logits=d_logits,
        visible=visible,
        invisible=math.sqrt(max(0.0, (d_matrix - visible) * (d_matrix + visible))),
        coherence=(d_logits / d_matrix) ** 2 if moved else math.nan,
        rms=d_matrix / math.sqrt(rows * columns),
        interval=(min(low, d_matrix), max(high, d_matrix)) if found.interval else (d_matrix,) * 2,
        _columns=squares.sqrt(),
        _input=Ma.input,
        _about=Ma.about.columns,
    )


def _rounding(matrix: KnowledgeMatrix) -> float:
    if matrix.about.origin.half:  # Rounded once, when it was stored.
        return torch.finfo(torch.float16).eps
    return _ROUNDINGS * torch.finfo(matrix.logits.dtype).eps


def _check_pair(a: KnowledgeMatrix, b: KnowledgeMatrix) -> None:
    for matrix in (a, b):
        if not isinstance(matrix, KnowledgeMatrix):
            raise InvalidInput(
                f"displacement takes two knowledge matrices, not a {type(matrix).__name__}. Pass "
                "what knowmat.matrix or knowmat.load returns, without calling dense()."
            )
    layouts = [matrix.input.squeeze().shape for matrix in (a, b)]
    if a.shape != b.shape or (layouts[0] != layouts[1] and min(map(len, layouts)) > 1):
        raise InvalidInput(
            f"The matrices have shapes {a.shape} and {b.shape}, at inputs of shapes "
            f"{tuple(a.input.shape)} and {tuple(b.input.shape)}, so their entries do not "
            "correspond. Compute both for the same classes, at inputs of one size and layout."
        )
    groups = [m.about.columns.groups for m in (a, b)]
    if len({own and replace(own, baseline=None) for own in groups}) > 1:
        raise InvalidInput(
            "The matrices' columns are summed over different groups, so their entries do not "
            "correspond. Store both with the same group=, or with none."
        )
    ids = [[part.ids for part in m.about.columns.given(m.input.shape)] for m in (a, b)]
    if ids[0] != ids[1]:
        raise InvalidInput(
            "The matrices look up other tokens or categories, and a column stands for the one that "
            "was looked up, so their entries do not correspond. To compare two texts, make both "
            "matrices at their embeddings."
        )
    if a.classes != b.classes:
        row = next(i for i, output in enumerate(a.classes) if output != b.classes[i])
        raise InvalidInput(
            f"The matrices hold different classes: row {row} is output {a.classes[row]} in one "
            f"and {b.classes[row]} in the other. Compute the second with classes=Ma.classes."
        )
    MeasuredFrom.of(a).check(MeasuredFrom.of(b), ("One matrix is", "the other"))
    # The rules agree on germs. Elsewhere their difference would pass for a movement.
    if a.rule != b.rule and not (a.is_germ and b.is_germ):
        raise InvalidInput(
            f"One matrix has rule={a.rule!r} and the other rule={b.rule!r}, which differ on this "
            "model. Compute both with one rule."
        )
