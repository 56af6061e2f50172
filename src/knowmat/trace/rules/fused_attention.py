"""Fused attention, frozen without being spelled out.

The spelling would be a third of a transformer's tape, and would hold many matrices of weights,
which long sequences have no room for.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from knowmat.core.pytorch import mask_size
from knowmat.quiver import (
    Arrow,
    AttentionSecant,
    AttentionTangent,
    FrozenWeights,
    MatMul,
    Scores,
    Shape,
)
from knowmat.trace.rules.base import Context, reshaped
from knowmat.trace.rules.fused import ATTENTIONS, attention_weights
from knowmat.trace.rules.movement import placed
from knowmat.trace.tape import Call, Frozen, Term, Value, substituted

_ARGUMENTS = ("query", "key", "value")
_MASK_LEVEL = 1e3
LEAST_WEIGHTS = 512 * 512  # For one head. Below this, holding them is quicker for many rows.


def stays_fused(name: str, named: dict[str, Any], varies: Any, rule: str | None) -> bool:
    if name not in ATTENTIONS or rule is None:
        return False
    query, key, value = (named[name] for name in _ARGUMENTS)
    if query.ndim != 4 or len(query) != len(value) or key.shape[:-1] != value.shape[:-1]:
        return False
    mask = named.get("attn_mask", named.get("attn_bias"))
    if mask is not None and (varies(mask) or named["is_causal"] or not mask.is_floating_point()):
        return False
    if rule == "tangent":
        return is_long(named)
    if rule == "secant" and mask is not None and _rounds_scores_away(mask):
        return False
    is_hybrid = rule.endswith("hybrid")
    if not is_long(named):
        return not is_hybrid and all(map(varies, (query, key, value)))
    # Whether a chord freezes the weights of constant values shows only once the rest is frozen.
    return (varies(query) or varies(key)) and (is_hybrid or rule == "secant" or varies(value))


def is_long(args: dict[str, Any]) -> bool:
    return args["query"].shape[-2] * args["key"].shape[-2] >= LEAST_WEIGHTS


def _rounds_scores_away(mask: Tensor) -> bool:
    """Whether it covers a whole line by a large number. Only the spelling shows that rounding."""
    highest = mask.amax(-1).float() if mask.dtype != torch.float64 else mask.amax(-1)
    return bool(((highest < -_MASK_LEVEL) & (highest > -mask_size(highest))).any())


def frozen_attention(call: Call, out: Value, context: Context) -> Frozen:
    """The weights times the values. Heads that share values count as more queries."""
    value = call["value"]
    if not value.varying:  # It only shares memory with something that varies.
        return Frozen([], context.numbers(out), curved=True)
    matrices, keys, width = seen = value.shape[0] * value.shape[1], *value.shape[2:]
    target = matrices, math.prod(out.shape[:-1]) // matrices, width
    product: Arrow
    if is_long(call.args):
        scores = _scores(call, context.numbers(call["query"]), context.numbers(call["key"]))
        product = FrozenWeights(seen, target, scores)
    else:
        weights = attention_weights(substituted(call.args, Value, context.numbers))
        product = MatMul(seen, target, weights.reshape(matrices, -1, keys), left=True)
    path = [*reshaped(value.shape, seen), product, *reshaped(target, out.shape)]
    return Frozen([(value, path)], curved=True)


def attention_tangent(call: Call, out: Value, context: Context) -> Frozen:
    query, key, value = (context.numbers(call[name]) for name in _ARGUMENTS)
    given = [call[name] for name in _ARGUMENTS]
    scoring = [place for place in (0, 1) if given[place].varying]
    shifts: tuple[Call, ...] = ()
    if scoring and not context.slopes_only:
        # The values' term gives the whole output. The query's and the key's are equal, as each
        # scales all scores alike, so taking one of the two off as often cancels them.
        first, factor = given[scoring[0]], (query, key)[scoring[0]]
        shift = Frozen([(first, [])], taken_off=(factor, factor.new_tensor(len(scoring))))
        shifts = (_inner_call("sub", shift, first.shape, context),)
        (given[scoring[0]],) = shifts[0].outputs
    (joined,) = (inner := _joining(given, context)).outputs
    arrow = AttentionTangent(joined.shape, out.shape, _scores(call, query, key), value)
    bias = None if call["value"].varying or context.slopes_only else context.numbers(out)
    return Frozen([(joined, [arrow])], bias, inner=(*shifts, inner))


def attention_secant(
    call: Call, out: Value, context: Context, ends: Callable[[Value], tuple[Tensor, Tensor]]
) -> Frozen:
    """`ends` gives a value's numbers in the two passes."""
    given = [call[name] for name in _ARGUMENTS]
    pairs = (ends(v) if v.varying else (context.numbers(v),) * 2 for v in given)
    query, key, value = map(torch.stack, pairs)
    (joined,) = (inner := _joining(given, context)).outputs
    arrow = AttentionSecant(joined.shape, out.shape, _scores(call, query, key), value)
    return Frozen([(joined, [arrow])], inner=(inner,))


def _joining(given: list[Value], context: Context) -> Call:
    """A call that puts the query, the key and the value one after another, flat."""
    sizes = [math.prod(value.shape) for value in given]
    shape, first = (sum(sizes),), 0
    terms: list[Term] = []
    for value, size in zip(given, sizes, strict=True):
        if value.varying:
            terms.append((value, reshaped(value.shape, (size,)) + placed((size,), shape, [first])))
        first += size
    return _inner_call("cat", Frozen(terms), shape, context)


def _inner_call(name: str, form: Frozen, shape: Shape, context: Context) -> Call:
    inner = Call(name, {}, None, frozen=form)
    inner.outputs.append(Value(shape, context.dtype, True, call=inner))
    return inner


def _scores(call: Call, query: Tensor, key: Tensor) -> Scores:
    mask, scale = call.args.get("attn_mask", call.args.get("attn_bias")), call["scale"]
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    return Scores(query, key, None if mask is None else mask.tensor, call["is_causal"], scale)
