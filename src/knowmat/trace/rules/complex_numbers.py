"""Operations on complex numbers, as maps between the real pairs that the tape holds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from knowmat.trace.pairs import lazy_signs
from knowmat.trace.rules.base import Context, rule, scaled, summed_to, varies
from knowmat.trace.rules.derivative import (
    by_tangent,
    derivative,
    held_argument,
    jacobian,
    partial_derivative,
)
from knowmat.trace.rules.fused import Arguments
from knowmat.trace.rules.gates import shares
from knowmat.trace.tape import Call, Frozen, Value, leaves

_COPIES = {"copy", "fill", "_to_copy", "clone"}
_LINEAR = {"_fft_r2c", "_fft_c2c", "_fft_c2r", "complex", "conj_physical", "_conj_physical"}


def on_pairs(call: Call, named: Arguments, outputs: list[Tensor], affine: bool) -> None:
    """Make the call take and give pairs, under a name that no rule for real numbers has.

    Args:
        named, outputs: the tensors of the real call.
        affine: the operation is affine in its varying arguments.
    """
    function = call.function
    assert function is not None
    if call.name in _COPIES:
        function = partial(_copied, outputs[0].is_complex(), outputs[0].shape)
    were_complex = {name: _are_complex(argument) for name, argument in named.items()}
    signs = [lazy_signs(output) for output in outputs]
    call.function = partial(_run_on_pairs, function, were_complex, signs)
    if call.name in _COPIES:
        call.name = "complex_copy"
    else:
        call.name = "complex_affine" if affine or call.name in _LINEAR else f"complex_{call.name}"
    call.pointwise = False


def _copied(to_complex: bool, shape: torch.Size, args: Arguments) -> Tensor:
    """A copy that keeps the precision and the device, as the quiver does."""
    (source,) = leaves(list(args.values()), Tensor)
    return (source + 0j if to_complex else source.real).expand(shape)


def _are_complex(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_are_complex(part) for part in argument]
    return isinstance(argument, Tensor) and argument.is_complex()


def _joined(argument: Any, was_complex: Any) -> Any:
    if isinstance(was_complex, list):
        return [_joined(*part) for part in zip(argument, was_complex, strict=True)]
    return torch.complex(*argument.unbind(-1)) if was_complex else argument


def _run_on_pairs(
    function: Callable[[Arguments], Any],
    were_complex: dict[str, Any],
    signs: list[Tensor | None],
    args: Arguments,
) -> list[Tensor]:
    joined = {name: _joined(args[name], was) for name, was in were_complex.items()}
    outputs = []
    for output, sign in zip(leaves(function(joined), Tensor), signs, strict=False):
        if output.is_complex():
            output = torch.stack([output.real, output.imag], -1)
        outputs.append(output if sign is None else output * sign)
    return outputs


@rule("affine", "complex_affine complex_copy")
def _affine(call: Call, out: Value, context: Context) -> Frozen:
    def on(source: Value | None, z: Tensor | None) -> Tensor:
        def pick(value: Value) -> Tensor | None:
            if value is source:
                return z
            return context.zeros(value.shape) if value.varying else held_argument(value, context)

        return call.run(pick)[call.outputs.index(out)].to(context.dtype)

    terms = [
        (source, jacobian(call, partial(on, source), context.zeros(source.shape), out.shape))
        for source in call.varying
    ]
    bias = on(None, None)
    return Frozen(terms, bias if bias.requires_grad or bias.any() else None)


@rule("nonlinear", "complex_abs")
def _magnitude(call: Call, out: Value, context: Context) -> Frozen:
    """It is a norm, whose chord is its gradient."""
    source, size = call["self"], context.numbers(out)[..., None]
    direction = context.numbers(source) / size.masked_fill(size == 0, 1)
    total = summed_to(source.shape, [len(out.shape)], out.shape)
    return Frozen([(source, scaled(source.shape, direction) + total)])


rule("nonlinear", "complex_linalg_vector_norm complex_norm")(derivative)


@rule("nonlinear", "complex_mul complex_mm complex_bmm complex_mv complex_dot complex_vdot")
def _product(call: Call, out: Value, context: Context) -> Frozen:
    if context.tangent:
        return derivative(call, out, context)
    first, second = call.values
    share_of = dict(zip((first, second), shares(first, second, context.roles), strict=True))
    terms = []
    for source, share in share_of.items():
        if share:
            _, path = partial_derivative(call, out, context, source)
            terms.append((source, path + scaled(out.shape, context.numbers(share))))
    return Frozen(terms, curved=True)


@rule("nonlinear", "complex_div complex_polar")
def _linear_in_the_first(call: Call, out: Value, context: Context) -> Frozen:
    """A denominator is frozen, and so is the angle of `polar`."""
    first, second = list(call.args.values())[:2]
    if context.tangent or not varies(first) or first is second:
        return by_tangent(call, out, context)
    return Frozen([partial_derivative(call, out, context, first)], curved=varies(second))
