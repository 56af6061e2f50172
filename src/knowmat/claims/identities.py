"""Claims about one matrix: what it is, and what leaves it unchanged."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from knowmat import symmetry
from knowmat.analysis.displacement import displacement
from knowmat.analysis.equivariance import equivariance_defect
from knowmat.api.functions import features
from knowmat.claims.findings import VISIBLE, Inapplicable, Measured, relative, worst
from knowmat.claims.subject import Subject, autograd_matrix, matrix


def row_sums(s: Subject) -> Measured:
    return Measured(relative(s.dense.sum(1), s(s.x), s.dense.abs().sum(1).norm()), s.tolerance)


def probes(s: Subject) -> Measured:
    width = s.dense.shape[1]
    columns = torch.cat([s.coordinates(8).cpu(), torch.tensor([width - 1])])
    # Single columns, and mixtures that reach every other column.
    vectors = torch.cat([s.dense.new_zeros(width, len(columns)), s.random(width, 2)], 1)
    vectors[columns, torch.arange(len(columns))] = 1
    return Measured(relative(s.dense @ vectors, s.matrix @ vectors), s.tolerance)


def autograd(s: Subject) -> Measured:
    s.require_germ()
    s.require_autograd()
    return Measured(relative(s.dense, autograd_matrix(s.model, s.x, len(s.dense))), s.tolerance)


def as_given(s: Subject) -> Measured:
    """The one check of the user's own dtype and input, and so of the live back end."""
    s.require_autograd()
    rule = "paper" if s.matrix.is_germ else "tangent"
    expected = autograd_matrix(s.given, s.given_x, len(s.given.classes))
    # "auto" never takes the live kernels for so few rows, though it does for the whole matrix.
    live = s.given_x.device.type == "cpu" and s.given_x.dtype == torch.float32
    errors = [
        relative(matrix(s.given, s.given_x, rule=rule, backend=backend).dense(), expected)
        for backend in (("dense", "live") if live else ("dense",))
    ]
    tolerance = s.tolerance
    if s.given_x.dtype != torch.float64:
        tolerance = max(tolerance, torch.finfo(s.given_x.dtype).eps ** 0.5)
    note = f"in {str(s.given_x.dtype).removeprefix('torch.')}, with the {rule} rule"
    return Measured(worst(*errors), tolerance, note + (", on both back ends" if live else ""))


def germ(s: Subject) -> Measured:
    y = s.inside(1e-2 * s.noise())
    jacobian, bias, outputs = s.dense[:, :-1] / s.x.flatten(), s.dense[:, -1], s(y)
    change = outputs - s(s.x)
    error = relative(jacobian @ y.flatten() + bias, outputs, change.norm())
    return Measured(error, s.tolerance_of(change))


def zero_coordinate(s: Subject) -> Measured:
    """Add a multiple of a coordinate that is 0: the germ changes, and the matrix cannot tell."""
    index, x = int(s.coordinates(1)), s.x.clone(memory_format=torch.contiguous_format)
    x.view(-1)[index] = 0
    first = matrix(s.model, x)
    effective = first.effective()
    extra = s.random(len(effective)) * effective.norm()
    second = matrix(lambda z: s.model(z.clone()) + extra * z.flatten()[index], x)
    effective[:, index] += extra
    errors = relative(second.dense(), first.dense()), relative(second.effective(), effective)
    return Measured(worst(*errors), s.tolerance)


def invariance(name: str, s: Subject, **options: Any) -> Measured:
    s.reserve(3)
    other = getattr(symmetry, name)(s.model, s.x, s.seed, **options)
    with torch.no_grad():
        logits = relative(other(s.x.clone()), s(s.x))
    pairs = zip_longest(other.parameters(), s.model.parameters())
    moved = any(new is None or old is None or not new.equal(old) for new, old in pairs)
    note = "" if moved else "the weights did not change"
    drift = relative(matrix(other, s.x).dense(), s.dense)
    return Measured(worst(drift, logits), s.tolerance, note, holds=moved)


def hidden_distance(s: Subject) -> Measured:
    s.reserve(2)
    other, y = symmetry.rescale(s.model, s.x, s.seed), s.far.input
    before, after = (_hidden(model, y) - _hidden(model, s.x) for model in (s.model, other))
    if not relative(after, before) > VISIBLE:
        raise Inapplicable("no positive factor reaches this model's penultimate features")
    distance = displacement(matrix(other, s.x), matrix(other, y)).d_matrix
    expected = (s.far.dense() - s.dense).norm()
    error = relative(expected.new_tensor(distance), expected)
    ratio = float(after.norm() / before.norm())
    note = f"the distance between penultimate features is multiplied by {ratio:.3g}"
    return Measured(error, s.tolerance, note, holds=abs(ratio - 1) > VISIBLE)


def equivariance(s: Subject) -> Measured:
    # Along an axis of length 1 the mirror image is the identity, which any matrix would obey.
    if not (axes := [axis for axis, length in enumerate(s.x.shape) if length > 1]):
        raise Inapplicable("needs an input of two or more coordinates")
    defect = _symmetrised_defect(s, lambda z: z.flip(axes[-1]))
    note = "for x ↦ (Ψ(x), Ψ(πx)), with π a mirror image"
    return Measured(worst(defect.matrix, defect.effective), s.tolerance, note)


def linear_equivariance(s: Subject) -> Measured:
    defect = _symmetrised_defect(s, torch.neg)
    note = f"with π = −1, which is no permutation, M's own defect is {defect.matrix:.2g}"
    return Measured(defect.effective, s.tolerance, note)


def _symmetrised_defect(s: Subject, action: Callable[[Tensor], Tensor]) -> Any:
    """Any model gives one that is equivariant under an involution: run it on both inputs."""

    def both(z: Tensor) -> Tensor:
        return torch.stack([s.model(z.clone()), s.model(action(z))])

    if not s(action(s.x)).isfinite().all():
        raise Inapplicable("the transformed input is outside the model's domain")
    return equivariance_defect(both, s.x, action, lambda outputs: outputs.flip(0), rule="paper")


def _hidden(model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return features(model, x if x.ndim > 1 else x[None])
