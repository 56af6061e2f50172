"""An operation's derivative, from autograd."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from knowmat.quiver import Operator
from knowmat.trace.rules.base import Context, refusal, tangent_to
from knowmat.trace.tape import Call, Frozen, Term, Value

Map = Callable[[Tensor], Tensor]


def with_argument(call: Call, out: Value, context: Context, source: Value, z: Tensor) -> Tensor:
    """One output of the call, in the quiver's dtype, with `z` in place of `source`."""

    def pick(value: Value) -> Tensor:
        if value is source:
            return z
        tensor = context.numbers(value) if value.dtype.is_floating_point else value.tensor
        # Autograd cannot save a tensor that was made in inference mode.
        return tensor.clone() if tensor.is_inference() else tensor

    return call.run(pick)[call.outputs.index(out)].to(context.dtype)


def vjp_of(function: Map, at: Tensor) -> Map:
    """g -> gᵀ · (the derivative of `function` at `at`). Differentiable if gradients are on."""
    with torch.enable_grad():
        z = at.clone() if at.requires_grad else at.clone().requires_grad_()
        y = function(z)

    def vjp(g: Tensor) -> Tensor:
        if not y.requires_grad:
            return torch.zeros_like(z)
        graph = torch.is_grad_enabled()
        return torch.autograd.grad(y, z, g, True, graph, materialize_grads=True)[0]

    return vjp


def derivative(call: Call, out: Value, context: Context) -> Frozen:
    """The tangent of any real operation that autograd can differentiate twice."""
    terms: list[Term] = []
    try:
        for source in call.varying:
            function = partial(with_argument, call, out, context, source)
            backward = vjp_of(_differentiable(function), context.numbers(source))
            # The transpose is linear, so its own transpose is the derivative. Some transposes
            # take logarithms, so not at zero.
            forward = vjp_of(backward, context.zeros(out.shape) + 1)
            terms.append((source, [Operator(source.shape, out.shape, forward, backward)]))
        return tangent_to(terms, out, context)
    except (RuntimeError, TypeError, IndexError) as error:
        raise refusal(call.place, f" (autograd says: {str(error).splitlines()[0]})") from error


def _differentiable(function: Map) -> Map:
    def checked(z: Tensor) -> Tensor:
        y = function(z)
        # An operator with no backward formula would otherwise pass for a constant.
        if y.grad_fn is None or "NotImplemented" in y.grad_fn.name():
            raise RuntimeError("it has no derivative")
        return y

    return checked
