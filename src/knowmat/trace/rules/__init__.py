"""How each operation is frozen: one file for each family. Importing a file registers its rules."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from knowmat.quiver import Gather, Scale
from knowmat.trace.rules import (  # noqa: F401
    affine,
    distances,
    losses,
    movement,
    norms,
    pooling,
    products,
    reductions,
    sampling,
    selection,
    solves,
)
from knowmat.trace.rules.base import RULES, Context, refusal
from knowmat.trace.rules.complex_numbers import on_pairs
from knowmat.trace.rules.derivative import by_tangent
from knowmat.trace.rules.elementwise import elementwise
from knowmat.trace.rules.fused import SPELLINGS, log_add_exp
from knowmat.trace.rules.fused_attention import attention_tangent, frozen_attention, stays_fused
from knowmat.trace.rules.gates import roles
from knowmat.trace.rules.softmax import warn_of_final_softmax
from knowmat.trace.tape import Call, Frozen, Value, leaves

STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "gt", "ge", "lt", "le"}

__all__ = ["refusal", "roles", "stays_fused", "warn_of_final_softmax"]


def freeze(call: Call, out: Value, context: Context) -> Frozen:
    """The frozen form of one output of a call."""
    if call.frozen is not None:
        return call.frozen
    if call.stays_fused and out is call.outputs[0]:
        return (attention_tangent if context.tangent else frozen_attention)(call, out, context)
    if call.name in RULES:
        return RULES[call.name][0](call, out, context)
    if not all(value.has_numbers for value in call.varying):
        # It was spelled out, and the spelling gives no twin for this output.
        raise refusal(call.place, " where its statistics are used")
    if call.pointwise and len(call.varying) == 1:
        return elementwise(call, out, context)
    return by_tangent(call, out, context)


def is_masked(name: str) -> bool:
    return name in RULES and RULES[name][1] == "masked"


def reads_values(name: str, args: dict[str, Any], varies: Callable[[Any], bool]) -> bool:
    """Whether the operation is nonlinear in these arguments, so freezing reads the activations."""
    kind = RULES[name][1] if name in RULES else "nonlinear"
    if kind != "product":
        return kind == "nonlinear"
    varying = [n for n, arg in args.items() if isinstance(arg, Tensor | Value) and varies(arg)]
    if len(varying) > 1 or args.get("training") or args.get("rounding_mode"):
        return True
    if "input" in args:
        return varying != ["input"]
    return name == "div" and varying != ["self"]


def note_complex(
    call: Call, named: dict[str, Any], read: list[Tensor], outputs: list[Tensor]
) -> None:
    """Restate the call on real pairs, if any of its tensors is complex."""
    if any(map(Tensor.is_complex, read + outputs)) or any(map(Tensor.is_neg, outputs)):
        affine = not reads_values(call.name, call.args, lambda value: value.varying)
        on_pairs(call, named, outputs, affine)


def is_relu_like(call: Call, form: Frozen) -> bool:
    """Whether the form is the same at every input, but for unit signs and pooling choices."""
    if form.curved or any(value.decided for value in call.values):
        return False
    if call.frozen is not None or not reads_values(call.name, call.args, lambda v: v.varying):
        return True
    return any(
        (isinstance(arrow, Scale) and arrow.sides is not None)
        or (isinstance(arrow, Gather) and arrow.windows is not None)
        for _, path in form.terms
        for arrow in path
    )


def may_be_spelled(name: str) -> bool:
    return name in SPELLINGS or name.startswith(("clamp", "logaddexp"))


def spelling(
    call: Call, named: dict[str, Any], varies: Callable[[Tensor], bool]
) -> Callable[[dict[str, Any]], Any] | None:
    """A function of the arguments that computes the same in simpler operations, if needed."""
    if call.name in SPELLINGS:
        return SPELLINGS[call.name]
    # With one varying argument these are elementwise functions.
    several = selection.clamp_between if call.name.startswith("clamp") else None
    several = log_add_exp if call.name == "logaddexp" else several
    if several and sum(map(varies, leaves(list(named.values()), Tensor))) > 1:
        return several
    return None


def rerun(call: Call) -> list[Tensor]:
    """The call's outputs, from the tensors that its arguments hold now."""
    if call.name in ("copy", "fill"):
        (source,), (out,) = call.varying, call.outputs
        return [source.tensor.to(out.dtype).expand(out.shape)]
    return call.run(lambda value: value.tensor)
