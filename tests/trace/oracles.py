"""The comparison that the tests of rules share."""

import warnings

import numpy as np
import torch
from torch import nn

import knowmat as km
from tests.support import autograd_matrix, randomised, relative


def chord(f):
    def frozen(z):
        start = f(torch.zeros_like(z))
        return start + z * ((f(z) - start) / z).detach()

    return frozen


def paper_chord(f):
    return lambda z: z * (f(z) / z).detach()


def softmax_chord(z, axis, log=False):
    """The slope from equal logits, with the logarithmic mean as an integral, by quadrature."""
    p, uniform = z.detach().softmax(axis), 1 / z.shape[axis]
    points, weights = np.polynomial.legendre.leggauss(60)
    mean = sum(
        w / 2 * p**t * uniform ** (1 - t) for t, w in zip((points + 1) / 2, weights, strict=True)
    )
    centred = z - (mean * z).sum(axis, keepdim=True) / mean.sum(axis, keepdim=True)
    return np.log(uniform) + centred if log else uniform + mean * centred


def half_each(a, b, product=torch.mul):
    return (product(a, b.detach()) + product(a.detach(), b)) / 2


def other(z):
    return z.roll(1, -1) + 0.3


def constant(*shape, seed=1):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape))


def check(function, frozen=None, shape=(5, 8), tolerance=1e-10):
    """Hold tangent to autograd, and chord to autograd on `frozen`, with no warning.

    A linear layer comes first, whose bias must travel through the frozen form.
    """
    first = randomised(nn.Linear(shape[-1], shape[-1])).double()
    x = constant(1, *shape, seed=0)

    def model(x):
        return function(first(x)[0])

    germ = autograd_matrix(model, x)
    expected = germ if frozen is None else autograd_matrix(lambda x: frozen(first(x)[0]), x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rule, matrix in (("chord", expected), ("hybrid", expected), ("tangent", germ)):
            M = km.matrix(model, x, rule=rule)
            assert relative(M.dense(), matrix) < tolerance, rule
            assert M.is_germ == (relative(matrix, germ) < tolerance), rule
