"""Fused attention, frozen without being spelled out.

Under chord the spelling would be a third of a transformer's tape. Under tangent it would hold many
matrices of weights, which long sequences have no room for.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from knowmat.quiver import AttentionTangent, MatMul
from knowmat.trace.rules.base import Context, reshaped, spread, tangent_to
from knowmat.trace.rules.fused import ATTENTIONS, attention_weights
from knowmat.trace.rules.movement import placed
from knowmat.trace.tape import Call, Frozen, Term, Value, substituted

LEAST_WEIGHTS = 512 * 512  # For one head. Below this the spelling is quicker for many rows.


def stays_fused(name: str, named: dict[str, Any], varies: Any, rule: str | None) -> bool:
    query = named["query"] if name in ATTENTIONS else None
    if query is None or query.ndim != 4 or len(query) != len(named["value"]):
        return False
    mask = named.get("attn_mask", named.get("attn_bias"))
    if mask is not None and (varies(mask) or named["is_causal"] or not mask.is_floating_point()):
        return False
    if rule == "tangent":
        return query.shape[-2] * named["key"].shape[-2] >= LEAST_WEIGHTS
    all_vary = all(varies(named[name]) for name in ("query", "key", "value"))
    return rule in ("chord", "paper") and all_vary


def frozen_attention(call: Call, out: Value, context: Context) -> Frozen:
    """The weights times the values. Heads that share values count as more queries."""
    value = call["value"]
    weights = attention_weights(substituted(call.args, Value, context.numbers))
    seen = value.shape[0] * value.shape[1], *value.shape[2:]
    weights = weights.reshape(seen[0], -1, seen[1])
    product = MatMul(seen, (*weights.shape[:2], seen[2]), weights, left=True)
    path = [*reshaped(value.shape, seen), product, *reshaped(product.target, out.shape)]
    if not value.varying:  # It only shares memory with something that varies.
        return Frozen([], context.numbers(out), curved=True)
    return Frozen([(value, path)], curved=True)


def attention_tangent(call: Call, out: Value, context: Context) -> Frozen:
    given = [call[name] for name in ("query", "key", "value")]
    copies = [out.shape[1] // value.shape[1] for value in given]  # Heads may share keys and values.
    tensors = [
        context.numbers(v).repeat_interleave(n, 1) for v, n in zip(given, copies, strict=True)
    ]
    shape, first = (sum(tensor.numel() for tensor in tensors),), 0
    terms: list[Term] = []
    for value, count, tensor in zip(given, copies, tensors, strict=True):
        if value.varying:
            batch, heads, *rest = value.shape
            one, many = (batch, heads, 1, *rest), (batch, heads, count, *rest)
            flat = (tensor.numel(),)
            path = reshaped(value.shape, one) + spread(one, many) + reshaped(many, flat)
            terms.append((value, path + placed(flat, shape, [first])))
        first += tensor.numel()
    inner = Call("cat", {}, None, frozen=Frozen(terms))
    joined = Value(shape, context.dtype, True, call=inner)
    joined.held = torch.cat([t.flatten() * v.varying for v, t in zip(given, tensors, strict=True)])
    inner.outputs.append(joined)
    mask = call.args.get("attn_mask", call.args.get("attn_bias"))
    arrow = AttentionTangent(
        shape,
        out.shape,
        query=tensors[0],
        key=tensors[1],
        value=tensors[2],
        mask=None if mask is None else context.numbers(mask),
        is_causal=call["is_causal"],
        scale=1 / math.sqrt(given[0].shape[-1]) if call["scale"] is None else call["scale"],
    )
    return replace(tangent_to([(joined, [arrow])], out, context), inner=(inner,))
