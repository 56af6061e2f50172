"""Small networks that show what activations, function values and the matrix cannot tell."""

from typing import Any

import torch
from torch import Tensor, nn

from knowmat.api.functions import matrices, matrix
from knowmat.claims.findings import VISIBLE, Measured, relative, worst
from knowmat.claims.subject import autograd_matrix


def same_activations() -> Measured:
    """Add to the first layer a direction that x cannot see."""
    x, first = _tensor([1.0, 2.0]), _tensor([[1.0, 0.5], [-0.5, 1.0], [0.25, -1.0]])
    blind = _tensor([[1.0], [0.5], [0.25]]) * _tensor([2.0, -1.0])
    last = [[1.0, 2.0, 3.0], [-1.0, 0.5, 1.0]]
    a, b = (_network(weight, [0.1, 0.2, 0.3], last) for weight in (first, first + blind))
    error = worst(*(relative(b[:depth](x), a[:depth](x)) for depth in (1, 2, 3)))
    gap = relative(matrix(b, x).dense(), matrix(a, x).dense())
    return Measured(error, note=f"the matrices differ by {gap:.2g}, relative", holds=gap > VISIBLE)


def one_two_one() -> Measured:
    """Two ways to write relu(x). No isomorphism changes the multiset of a network's path values."""
    a = _network([[1.0], [1.0]], [0.0, 0.0], [[0.5, 0.5]])
    b = _network([[1.0], [2.0]], [0.0, 0.0], [[0.25, 0.375]])
    points = torch.linspace(-2, 2, 8, dtype=torch.float64)[:, None]
    expected = torch.cat([points.relu(), torch.zeros_like(points)], 1)[:, None]
    error = worst(*(relative(matrices(net, points), expected) for net in (a, b)))
    paths = [sorted((net[2].weight[0] * net[:2](_tensor([1.0]))).tolist()) for net in (a, b)]
    note = f"at x = 1 the path values are {paths[0]} and {paths[1]}"
    return Measured(error, note=note, holds=paths[0] != paths[1])


def hard_tanh() -> Measured:
    """Piecewise linear is not enough: a saturated unit has slope 0 and chord 1/z."""
    net, x = _network([[2.0]], [0.0], [[1.0]], nn.Hardtanh()), _tensor([1.0])
    found = matrix(net, x)
    chord, germ = found.dense(), autograd_matrix(net, x, 1)
    error = worst(relative(chord, _tensor([[1.0, 0.0]])), relative(chord.sum(1), net(x)))
    note = f"the matrix is {chord[0].tolist()}, and the germ {germ[0].tolist()}"
    return Measured(error, note=note, holds=relative(chord, germ) > VISIBLE and not found.is_germ)


def close_functions() -> Measured:
    """A ramp of height ε and slope K across x, against the same hidden layer with no ramp."""
    height, x, errors, close = 2.0**-10, _tensor([1.0]), [], True
    for slope in (2.0**4, 2.0**12, 2.0**20):
        half = height / slope / 2
        flat, ramp = (
            _network([[1.0], [1.0]], [half - 1, -half - 1], [[k, -k]]) for k in (0.0, slope)
        )
        # Both are piecewise linear and level outside the ramp, so its ends give the supremum.
        ends = _tensor([[0.0], [1 - half], [1 + half], [2.0]])
        close &= bool((ramp(ends) - flat(ends)).abs().max() <= height)
        drift = (matrix(ramp, x).dense() - matrix(flat, x).dense()).norm()
        errors.append(relative(drift, slope * _tensor([1.0, half - 1]).norm()))
    note = f"functions within {height:.1g} of each other, matrices {drift:.2g} apart"
    return Measured(worst(*errors), note=note, holds=close)


def _tensor(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64)


def _network(first: Any, bias: Any, last: Any, activation: nn.Module | None = None) -> Any:
    layers = [nn.Linear(len(w[0]), len(w), bias=False, device="meta") for w in (first, last)]
    layers[0].weight, layers[0].bias, layers[1].weight = (
        nn.Parameter(_tensor(values), requires_grad=False) for values in (first, bias, last)
    )
    return nn.Sequential(layers[0], activation or nn.ReLU(), layers[1]).eval()
