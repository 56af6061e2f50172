"""Which factor of a product is the gate, and so is frozen."""

from collections.abc import Mapping

from knowmat.trace.rules.base import RULES, Role, varies
from knowmat.trace.rules.movement import moved
from knowmat.trace.rules.resting import SOFTMAXES
from knowmat.trace.rules.solves import RIGHT_SIDES
from knowmat.trace.tape import Call, Value

STATISTIC, GATE, ACTIVATION, OTHER = range(4)

_GATES = {"sigmoid", "hardsigmoid", "sign", "sgn", "heaviside"}
_INVERSES = {"linalg_inv_ex", "linalg_pinv", "cholesky_inverse"}
_ACTIVATIONS = {"hardswish", "log_sigmoid_forward", "_prelu_kernel", "rrelu_with_noise"}
_ARITHMETIC = {
    "add", "sub", "rsub", "neg", "mul", "div", "clone", "_to_copy", "copy", "where", "masked_fill",
}  # fmt: skip
_MOVES = {
    "view", "twin", "cat", "stack", "constant_pad_nd", "scatter", "index_put", "topk", "sort",
    "max", "min", "amax", "amin", "upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d",
    "upsample_trilinear3d", "complex_copy",
    *(name for name, (freezer, _) in RULES.items() if freezer is moved),
}  # fmt: skip


def shares(first: Value, second: Value, roles: Mapping[Value, Role]) -> tuple[float, float]:
    """How much of a product passes through each factor: none through the frozen one."""
    a, b = _role(first, roles), _role(second, roles)
    # In z·gate(z) the gate is frozen whatever z came from, as it is in the fused activation.
    if a.root is b.root and (a.steps < b.steps or b.steps < a.steps):
        return (1, 0) if a.steps < b.steps else (0, 1)
    if a.rank == b.rank:
        return 0.5, 0.5
    return (1, 0) if a.rank > b.rank else (0, 1)


def is_softmax(value: Value, roles: Mapping[Value, Role]) -> bool:
    return _role(value, roles).softmax


def roles(calls: list[Call]) -> dict[Value, Role]:
    found: dict[Value, Role] = {}
    for call in calls:
        if call.outputs[0].varying and call.varying:
            found[call.outputs[0]] = _role_of_output(call, found)
    return found


def _role(value: Value, known: Mapping[Value, Role]) -> Role:
    return known.get(value) or Role(OTHER, value)


def _role_of_output(call: Call, known: Mapping[Value, Role]) -> Role:
    name, out = call.name, call.outputs[0]
    inputs = [_role(value, known) for value in call.values if value.varying]
    if name in SOFTMAXES:
        return Role(GATE, out, softmax=True)
    if name in _INVERSES or (name in RIGHT_SIDES and not call[RIGHT_SIDES[name]].varying):
        return Role(STATISTIC, out)
    if name in _MOVES:
        return Role(max(r.rank for r in inputs), out, softmax=all(r.softmax for r in inputs))
    if not (call.pointwise or name in _ACTIVATIONS or name in _ARITHMETIC):
        return Role(OTHER, out)
    first = inputs[0]
    inverted = name == "div" and not varies(call["self"])
    if len(inputs) == 1 and name in _ARITHMETIC and not inverted:
        return first
    one_root = all(role.root is first.root for role in inputs)
    root = first.root if one_root else out
    steps = frozenset().union(*(role.steps for role in inputs)) if one_root else frozenset()
    if len(inputs) == 1:
        if inverted or name in ("rsqrt", "reciprocal") or _negative_power(call):
            return Role(STATISTIC, root, steps | {call})
        is_gate = name in _GATES or _hard_sigmoid(call)
        return Role(GATE if is_gate else ACTIVATION, root, steps | {call})
    if name in ("mul", "div") and one_root:
        return Role(ACTIVATION, root, steps | {call})
    if name in ("mul", "div") and _normalises(call, inputs):
        return Role(GATE, out, softmax=True)
    return Role(OTHER, root, steps)


def _negative_power(call: Call) -> bool:
    return call.name == "pow" and isinstance(call["exponent"], int | float) and call["exponent"] < 0


def _hard_sigmoid(call: Call) -> bool:
    """relu6(z + 3), as the first MobileNet-v3 code spells it."""
    before = call.varying[0].call
    if call.name != "hardtanh" or (call["min_val"], call["max_val"]) != (0, 6) or before is None:
        return False
    return before.name == "add" and before["other"] == 3


def _normalises(call: Call, inputs: list[Role]) -> bool:
    """exp(s) over a statistic, which is a softmax spelled out; or a gate renormalised."""
    for value, role, other in zip(call.values, inputs, inputs[::-1], strict=False):
        divided = call.name == "div" or other.rank == STATISTIC
        if divided and (role.rank == GATE or (value.call is not None and value.call.name == "exp")):
            return True
        if call.name == "div":
            break
    return False
