"""Fused attention, frozen without being spelled out.

Under chord the spelling would be a third of a transformer's tape. Under tangent and secant it would
hold many matrices of weights, which long sequences have no room for.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from knowmat.quiver import AttentionSecant, AttentionTangent, MatMul
from knowmat.trace.rules.base import Context, reshaped, spread, tangent_to
from knowmat.trace.rules.fused import ATTENTIONS, attention_weights
from knowmat.trace.rules.movement import placed
from knowmat.trace.tape import Call, Frozen, Term, Value, substituted

_ARGUMENTS = ("query", "key", "value")
_LARGE = 1e3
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
    if rule == "secant" and mask is not None and _rounds_scores_away(mask):
        return False
    all_vary = all(varies(named[name]) for name in _ARGUMENTS)
    return rule in ("chord", "paper", "secant") and all_vary


def _rounds_scores_away(mask: Tensor) -> bool:
    """Whether it covers a whole line by a large number. Only the spelling shows that rounding."""
    highest = mask.amax(-1).float() if mask.dtype != torch.float64 else mask.amax(-1)
    return bool(((highest < -_LARGE) & (highest > torch.finfo(highest.dtype).min / 1024)).any())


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
    given = [call[name] for name in _ARGUMENTS]
    query, key, value = tensors = [_for_each_head(context.numbers(v), out) for v in given]
    (joined,) = (inner := _joining(given, out, context)).outputs
    joined.held = torch.cat([t.flatten() * v.varying for v, t in zip(given, tensors, strict=True)])
    arrow = AttentionTangent(joined.shape, out.shape, query, key, value, *_options(call, context))
    return replace(tangent_to([(joined, [arrow])], out, context), inner=(inner,))


def attention_secant(
    call: Call, out: Value, context: Context, ends: Callable[[Value], tuple[Tensor, Tensor]]
) -> Frozen:
    """`ends` gives a value's numbers in the two passes."""
    given = [call[name] for name in _ARGUMENTS]
    pairs = (ends(v) if v.varying else (context.numbers(v),) * 2 for v in given)
    query, key, value = (_for_each_head(torch.stack(pair), out) for pair in pairs)
    (joined,) = (inner := _joining(given, out, context)).outputs
    arrow = AttentionSecant(joined.shape, out.shape, query, key, value, *_options(call, context))
    return Frozen([(joined, [arrow])], inner=(inner,))


def _for_each_head(tensor: Tensor, out: Value) -> Tensor:
    """Heads may share keys and values."""
    copies = out.shape[1] // tensor.shape[-3]
    return tensor.repeat_interleave(copies, -3) if copies > 1 else tensor


def _joining(given: list[Value], out: Value, context: Context) -> Call:
    """A call that puts these one after another, flat, with a copy for each head."""
    sizes = [math.prod(value.shape) * out.shape[1] // value.shape[1] for value in given]
    shape, first = (sum(sizes),), 0
    terms: list[Term] = []
    for value, size in zip(given, sizes, strict=True):
        if value.varying:
            batch, heads, *rest = value.shape
            one, many = (batch, heads, 1, *rest), (batch, heads, out.shape[1] // heads, *rest)
            path = reshaped(value.shape, one) + spread(one, many) if one != many else []
            path += reshaped(many if path else value.shape, (size,))
            terms.append((value, path + placed((size,), shape, [first])))
        first += size
    inner = Call("cat", {}, None, frozen=Frozen(terms))
    inner.outputs.append(Value(shape, context.dtype, True, call=inner))
    return inner


def _options(call: Call, context: Context) -> tuple[Tensor | None, bool, float]:
    mask, scale = call.args.get("attn_mask", call.args.get("attn_bias")), call["scale"]
    scale = 1 / math.sqrt(call["query"].shape[-1]) if scale is None else scale
    return None if mask is None else context.numbers(mask), call["is_causal"], scale
