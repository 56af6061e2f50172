"""Attention, found on the tape: a matrix product with a softmax's weights as one factor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from knowmat.quiver import Shape
from knowmat.trace.rules.base import Role
from knowmat.trace.rules.fused_attention import is_long
from knowmat.trace.rules.gates import is_softmax
from knowmat.trace.tape import Call, Value

MATRIX_PRODUCTS = {"mm", "bmm", "mv", "addmm", "baddbmm"}
# What may stand between the product of queries and keys and the weights: scales, masks, position
# biases, a soft cap, and the steps of a softmax that is spelled out.
_ON_SCORES = {
    "view", "twin", "clone", "_to_copy", "copy", "cat", "add", "sub", "rsub", "neg", "mul", "div",
    "where", "masked_fill", "maximum", "clamp", "clamp_min", "tanh", "exp", "sum", "reciprocal",
    "max", "amax", "logsumexp", "_log_softmax", "_softmax", "_safe_softmax", "_masked_softmax",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Attention:
    """One product of weights and values.

    Attributes:
        layout: the product's output as (windows, heads, queries, width).
        width_first: its last two axes are the other way round.
        is_usual: the weights are (batch, heads, queries, keys), less any of the first axes.
            Otherwise `layout` may take chunks or positions for heads.
    """

    product: Call
    weights: Value
    layout: Shape
    width_first: bool
    is_usual: bool = True


def attentions(calls: list[Call], roles: Mapping[Value, Role]) -> list[Attention]:
    found = []
    for call in calls:
        if call.stays_fused:
            found.append(Attention(call, call.outputs[0], call.outputs[0].shape, False))
        elif call.name in MATRIX_PRODUCTS:
            first, second = call.values[-2:]
            weights = [v for v in (first, second) if v.varying and _is_weights(v, roles)]
            if weights:
                found.append(_attention(call, weights[0], weights[0] is not first))
    return found


def through_weights(found: list[Attention], roles: Mapping[Value, Role]) -> set[Call]:
    """The calls from the product of queries and keys to that of weights and values."""
    calls = {attention.product for attention in found}
    waiting = [attention.weights for attention in found]
    while waiting:
        value = waiting.pop()
        if (call := value.call) is None or call in calls:
            continue
        is_product = call.name in MATRIX_PRODUCTS or call.name == "mul"
        if is_product and not is_softmax(value, roles) and len(call.varying) > 1:
            calls.add(call)
        elif call.name in _ON_SCORES or is_softmax(value, roles):
            calls.add(call)
            waiting += call.varying
    return calls


def around_long_attention(calls: list[Call], dtype: torch.dtype) -> set[Value]:
    """The outputs of long attentions and the values that pass them by, if held in `dtype`.

    They are the cuts that `heads` reads. To push them there would take as long as the model's pass.
    """
    long = {call for call in calls if call.stays_fused and is_long(call.args)}
    found: set[Value] = set()
    read_later: set[Value] = set()
    for call in reversed(calls if long else ()):
        read_later.difference_update(call.outputs)
        if call in long:
            found.update(read_later, call.outputs[:1])
        read_later.update(call.varying)
    return {value for value in found if value.held is not None and value.held.dtype == dtype}


def streams_among(calls: list[Call], around: set[Value]) -> set[Value]:
    """The other sums that the pass holds in the form of those values: the cuts of a heat map."""
    forms = {(value.shape, value.tensor.dtype) for value in around}
    sums = (call.outputs[0] for call in calls if call.name == "add" and call.outputs)
    return {v for v in sums if v.held is not None and (v.shape, v.held.dtype) in forms}


def _is_weights(value: Value, roles: Mapping[Value, Role]) -> bool:
    """A softmax, also as the exponential of its logarithm."""
    call = _unmoved(value).call
    if is_softmax(value, roles) or call is None or call.name != "exp":
        return is_softmax(value, roles)
    step = _unmoved(call.varying[0]).call
    if step is not None and step.name == "sub" and isinstance(step["other"], Value):
        step = _unmoved(step["other"]).call
    return step is not None and step.name in ("_log_softmax", "logsumexp")


def _unmoved(value: Value) -> Value:
    while value.call is not None and value.call.name in ("view", "clone", "_to_copy"):
        value = value.call.varying[0]
    return value


def _attention(product: Call, weights: Value, width_first: bool) -> Attention:
    shape = product.outputs[0].shape
    *batch, rows, columns = (1, *shape, 1) if product.name == "mv" else (1, *shape)
    queries, width = (columns, rows) if width_first else (rows, columns)
    # The product has its leading axes merged. The softmax still shows the heads apart.
    softmax = _unmoved(weights)
    lines = math.prod(batch) * queries
    heads, is_usual = batch[-1], batch[-1] == 1
    if len(softmax.shape) > 2 and math.prod(softmax.shape[:-1]) == lines:
        is_usual |= len(softmax.shape) <= 4 and softmax.shape[-2] == queries
        heads, queries = softmax.shape[-3:-1]
    layout = lines // (heads * queries), heads, queries, width
    return Attention(product, weights, layout, width_first, is_usual)
