"""The secant rule, written apart from knowmat's: as autograd on cat([input, baseline]).

Each nonlinear function keeps its value, and takes as its gradient a linear map S with
S(a − b) = f(a) − f(b).
"""

import torch
from torch.overrides import TorchFunctionMode


def _other(t):
    return t.detach().roll(len(t) // 2, 0)


def _middle(t):
    return (t.detach() + _other(t)) / 2


def _with_slope(value, linear):
    return value.detach() + (linear - linear.detach())


def _elementwise(f, z):
    a, b = z.detach(), _other(z)
    centre = _middle(z).requires_grad_()
    (tangent,) = torch.autograd.grad(f(centre.clone()).sum(), centre)
    y = f(a.clone())
    near = (a - b).abs() <= torch.finfo(z.dtype).eps ** 0.5 * (a.abs() + b.abs())
    return _with_slope(y, torch.where(near, tangent, (y - _other(y)) / (a - b)) * z)


def _product(f, a, b):
    return _with_slope(f(a.detach(), b.detach()), f(a, _middle(b)) + f(_middle(a), b))


def _softmax(z):
    log = z.detach().log_softmax(-1).clamp_min(-1e4)
    gap = (log - _other(log)).abs()
    mean = torch.maximum(log, _other(log)).exp() * torch.where(gap > 0, -torch.expm1(-gap) / gap, 1)
    z = torch.where(mean > 0, z, 0)
    average = (mean * z).sum(-1, keepdim=True) / mean.sum(-1, keepdim=True)
    return _with_slope(log.exp(), mean * (z - average))


def _layer_norm(z, shape, weight, bias, eps=1e-5):
    z = z - z.mean(-1, keepdim=True)
    scale = _elementwise(torch.rsqrt, _product(torch.mul, z, z).mean(-1, keepdim=True) + eps)
    return _product(torch.mul, z, scale) * weight + bias


class Secant(TorchFunctionMode):
    def __torch_function__(self, f, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(f, "__name__", "")
        varying = [getattr(a, "requires_grad", False) for a in args[:2]]
        if varying[:1] == [True]:
            if name in ("gelu", "relu"):
                return _elementwise(lambda z: f(z, *args[1:], **kwargs), args[0])
            if name in ("matmul", "__matmul__") and all(varying):
                return _product(f, *args)
            if name == "softmax":
                return _softmax(args[0])
            if name == "layer_norm":
                return _layer_norm(*args, **kwargs)
        return f(*args, **kwargs)
