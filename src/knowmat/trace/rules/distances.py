"""Distances between sets of points, frozen as the norms of their differences are."""

import math
from functools import partial

import torch
from torch import Tensor

from knowmat.quiver import Arrow, MatMul, Operator, View
from knowmat.trace.rules.base import Context, reshaped, rule, scaled, spread, summed, tangent_to
from knowmat.trace.rules.derivative import derivative, vjp_of
from knowmat.trace.rules.elementwise import elementwise
from knowmat.trace.rules.fused import Arguments, spells
from knowmat.trace.tape import Call, Frozen, Term, Value

# The most numbers that the differences between points may take at once.
_ROOM = 1 << 23


@spells("dist")
def _one_distance(args: Arguments) -> Tensor:
    return torch.linalg.vector_norm(args["self"] - args["other"], args["p"])


@spells("_pdist_forward")
def _within_one_set(args: Arguments) -> Tensor:
    points = args["self"]
    first, second = torch.triu_indices(len(points), len(points), 1, device=points.device)
    return _exact_distances(points, points, args["p"])[first, second]


def _exact_distances(points: Tensor, others: Tensor, p: float) -> Tensor:
    return torch.cdist(points, others, p, "donot_use_mm_for_euclid_dist")


@rule("nonlinear", "hypot")
def _hypotenuse(call: Call, out: Value, context: Context) -> Frozen:
    """The norm of two numbers. With one of them constant it is an activation."""
    is_norm = all(value.varying for value in call.values)
    return (derivative if is_norm else elementwise)(call, out, context)


@rule("nonlinear", "_cdist_forward _euclidean_dist")
def _between_two_sets(call: Call, out: Value, context: Context) -> Frozen:
    """A norm's chord is its gradient, so all rules agree."""
    batch = out.shape[:-2]

    def flat(value: Value) -> Tensor:
        return context.numbers(value).expand(*batch, -1, -1).reshape(-1, *value.shape[-2:])

    terms: list[Term] = []
    for own, other, swapped in ((call["x1"], call["x2"], False), (call["x2"], call["x1"], True)):
        if not own.varying:
            continue
        points, expanded = flat(own), (*batch, *own.shape[-2:])
        enter = spread(own.shape, expanded) + reshaped(expanded, tuple(points.shape))
        for path in _slopes(points, flat(other), call.args.get("p", 2.0)):
            if swapped:
                path.append(View.of(path[-1].target, lambda t: t.mT))
            terms.append((own, enter + path + reshaped(path[-1].target, out.shape)))
    return tangent_to(terms, out, context)


def _slopes(points: Tensor, others: Tensor, p: float) -> list[list[Arrow]]:
    """Paths whose sum is the derivative of the distances (sets, points, others) in the points."""
    source = sets, count, width = tuple(points.shape)
    target = sets, count, others.shape[1]
    if math.prod(target) * width <= _ROOM:
        directions = _directions(points, others, p).flatten(0, 1).mT
        arrow = MatMul((sets * count, 1, width), (sets * count, 1, target[2]), directions)
        return [[*reshaped(source, arrow.source), arrow, *reshaped(arrow.target, target)]]
    if p != 2:
        forward, backward = (partial(_in_blocks, points, others, p, back) for back in (False, True))
        return [[Operator(source, target, forward, backward)]]
    # (point − other) · change / distance, as two products. Centring keeps them small.
    distances, centre = _exact_distances(points, others, p), others.mean(1, keepdim=True)
    divide = scaled(target, 1 / distances.masked_fill(distances == 0, torch.inf))
    own = scaled(source, points - centre) + summed(source, [2]) + spread((sets, count, 1), target)
    return [own + divide, [MatMul(source, target, (centre - others).mT), *divide]]


def _directions(points: Tensor, others: Tensor, p: float) -> Tensor:
    """The gradient of each distance in its point: (sets, points, others, width)."""
    differences = points[:, :, None] - others[:, None]
    pull = vjp_of(partial(torch.linalg.vector_norm, ord=p, dim=-1), differences)
    return pull(differences.new_ones(differences.shape[:-1]))


def _in_blocks(points: Tensor, others: Tensor, p: float, backwards: bool, v: Tensor) -> Tensor:
    size, parts = max(1, _ROOM // others.numel()), []
    for some, part in zip(points.split(size, 1), v.split(size, 1), strict=True):
        directions = _directions(some, others, p)
        parts.append(part[:, :, None] @ (directions if backwards else directions.mT))
    return torch.cat(parts, 1)[:, :, 0]
