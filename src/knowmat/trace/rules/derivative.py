"""An operation's derivative, from autograd."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from knowmat.core.errors import first_line
from knowmat.quiver import Arrow, MatMul, Operator, Shape
from knowmat.trace.rules.base import (
    Context,
    infinite_slope,
    refusal,
    reshaped,
    scaled,
    tangent_to,
    times,
    without_masked_units,
)
from knowmat.trace.tape import Call, Frozen, Term, Value

Map = Callable[[Tensor], Tensor]

# A Jacobian with at most this many rows and columns is written out, which makes it quick to apply.
_SMALL = 256
# The most numbers that may be computed to write out a Jacobian, and how many at a time.
_MOST_WORK = 1 << 32
_BLOCK = 1 << 22
# Constant between their jumps. Autograd has no formula for them.
_STEPS = {"floor_divide", "heaviside"}
# So is the first output of these, which is a sign or a permutation.
_FIRST_IS_A_STEP = {"_linalg_slogdet", "linalg_lu", "lu_unpack"}


def by_tangent(call: Call, out: Value, context: Context) -> Frozen:
    """The rule for an operation that has no chord."""
    if call.name in _FIRST_IS_A_STEP and out is call.outputs[0]:
        return Frozen([], context.numbers(out))
    form = derivative(call, out, context)
    warn_of_tangent(call, context)
    return form


def warn_of_tangent(call: Call, context: Context) -> None:
    if not context.tangent:
        context.warn_once(
            call.name,
            f"{call.place} has no chord rule, so its tangent is used, and what that misses goes to "
            "the bias column. To freeze it in another way, use knowmat.register_rule.",
        )


def derivative(call: Call, out: Value, context: Context) -> Frozen:
    """The tangent of any operation that autograd can differentiate."""
    terms = [partial_derivative(call, out, context, source) for source in call.varying]
    form = tangent_to(terms, out, context)
    if form.bias is not None and (context.numbers(out).isfinite() & ~form.bias.isfinite()).any():
        raise infinite_slope(call.place)
    return form


def partial_derivative(call: Call, out: Value, context: Context, source: Value) -> Term:
    """The derivative in one argument."""
    if call.pointwise:
        slopes = unit_slopes(call, out, context, source, context.numbers(source).expand(out.shape))
        return times(source, without_masked_units(call, slopes, out.tensor), out.shape)
    # An arrow may keep this function, and outlives the numbers on the tape.
    held = {value: held_argument(value, context) for value in call.values if value is not source}
    slot = call.outputs.index(out)

    def function(z: Tensor) -> Tensor:
        return call.run(lambda value: held.get(value, z))[slot].to(context.dtype)

    return source, jacobian(call, function, context.numbers(source), out.shape)


def unit_slopes(call: Call, out: Value, context: Context, source: Value, z: Tensor) -> Tensor:
    """The derivative of an elementwise operation in one argument, at `z` of the output's shape."""
    if call.name in _STEPS:
        return torch.zeros_like(z)
    function = _differentiable(partial(with_argument, call, out, context, source))
    with _refusing(call):
        return vjp_of(function, z)(z.new_ones(()).expand_as(z))


def with_argument(call: Call, out: Value, context: Context, source: Value, z: Tensor) -> Tensor:
    """One output of the call, in the quiver's dtype, with `z` in place of `source`."""

    def pick(value: Value) -> Tensor:
        return z if value is source else held_argument(value, context)

    return call.run(pick)[call.outputs.index(out)].to(context.dtype)


def held_argument(value: Value, context: Context) -> Tensor:
    """An argument's numbers, for a call that autograd watches."""
    tensor = context.numbers(value) if value.dtype.is_floating_point else value.tensor
    # Autograd cannot save a tensor that was made in inference mode.
    return tensor.clone() if tensor.is_inference() else tensor


def vjp_of(function: Map, at: Tensor) -> Map:
    """g -> gᵀ · (the derivative of `function` at `at`). Differentiable if gradients are on."""
    with torch.enable_grad():
        z = at.clone() if at.requires_grad else at.clone().requires_grad_()
        y = function(z)

    def vjp(g: Tensor) -> Tensor:
        graph = torch.is_grad_enabled()
        (pulled,) = torch.autograd.grad(y, z, g, True, graph, allow_unused=True)
        if pulled is None:
            raise RuntimeError("it gives no gradient for an argument that follows the input")
        # The gradient of `sgn` is a placeholder for zeros, with no memory until it is copied.
        return pulled.clone()

    return vjp


def jacobian(call: Call, function: Map, at: Tensor, target: Shape) -> list[Arrow]:
    """Arrows for the derivative of `function` at `at`."""
    source = tuple(at.shape)
    with _refusing(call):
        backward = vjp_of(_differentiable(function), at)
        if max(at.numel(), math.prod(target)) <= _SMALL:
            return _written_out(call, backward, at, target)
        # The transpose is linear, so its own transpose is the derivative, if autograd has that.
        # Some transposes take logarithms, so not at zero.
        with suppress(RuntimeError):
            forward = vjp_of(_differentiable(backward), at.new_ones(target))
            forward(torch.zeros_like(at))
            return [Operator(source, target, forward, backward)]
        return _from_transpose(call, function, backward, at, target)


def _from_transpose(
    call: Call, function: Map, backward: Map, at: Tensor, target: Shape
) -> list[Arrow]:
    """For an operation that autograd differentiates only once. Most are elementwise or linear."""
    source, generator = tuple(at.shape), torch.Generator().manual_seed(0)
    g = torch.randn(target, generator=generator).to(at)
    pulled, close = backward(g), 64 * torch.finfo(at.dtype).eps
    if source == target:
        slopes = backward(torch.ones_like(g))
        if torch.allclose(pulled, g * slopes, close, close * float(slopes.abs().mean())):
            return scaled(target, slopes)
    v = torch.randn(source, generator=generator).to(at)
    with suppress(RuntimeError):  # Noise may lie outside the operation's domain.
        terms = g * function(v)
        if (terms.sum() - (pulled * v).sum()).abs() < close * terms.norm():
            return [Operator(source, target, function, backward)]
    if g.numel() * (g.numel() + at.numel()) > _MOST_WORK:
        why = "which autograd differentiates only once, with a Jacobian too large to write out"
        raise refusal(call.place, f", {why} ({g.numel():,} × {at.numel():,})")
    return _written_out(call, backward, at, target)


def _written_out(call: Call, backward: Map, at: Tensor, target: Shape) -> list[Arrow]:
    """The Jacobian as a matrix, pulled row by row. A large one is kept sparse."""
    source, rows, columns = tuple(at.shape), math.prod(target), at.numel()
    transpose = Operator(target, source, backward, backward)
    units, blocks = torch.arange(rows, device=at.device), []
    for some in units.split(max(1, _BLOCK // max(rows, columns))):
        seeds = (some[:, None] == units).to(at.dtype).view(len(some), *target)
        block = transpose.push(seeds).reshape(len(some), columns)
        if not block.isfinite().all():
            raise infinite_slope(call.place)
        blocks.append(block if rows * columns <= _BLOCK else block.to_sparse())
    arrow = matrix_arrow((1, columns), (1, rows), torch.cat(blocks).t(), left=False)
    return [*reshaped(source, arrow.source), arrow, *reshaped(arrow.target, target)]


def matrix_arrow(source: Shape, target: Shape, weight: Tensor, left: bool) -> Arrow:
    """The product with a dense or a sparse matrix, which stands on the `left` or on the right."""
    if weight.layout == torch.strided:
        return MatMul(source, target, weight, left)
    sparse = weight.to_sparse_coo()

    def product(matrix: Tensor, v: Tensor) -> Tensor:
        return matrix.to(v.dtype) @ v if left else (matrix.to(v.dtype).t() @ v.t()).t()

    return Operator(source, target, partial(product, sparse), partial(product, sparse.t()))


@contextmanager
def _refusing(call: Call) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, IndexError) as error:
        raise refusal(call.place, f" (autograd says: {first_line(error)})") from error


def _differentiable(function: Map) -> Map:
    def checked(z: Tensor) -> Tensor:
        y = function(z)
        # An operator with no backward formula would otherwise pass for a constant.
        if y.grad_fn is None or "NotImplemented" in y.grad_fn.name():
            raise RuntimeError("it has no derivative")
        return y

    return checked
