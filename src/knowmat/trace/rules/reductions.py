"""Products along an axis, sums that skip NaN, and bags of embeddings."""

import math

import torch
from torch import Tensor

from knowmat.trace.rules.base import Context, reduced_axes, rule, scaled, summed_to
from knowmat.trace.rules.derivative import derivative, vjp_of, with_argument
from knowmat.trace.rules.fused import Arguments, spells
from knowmat.trace.tape import Call, Frozen, Value


@rule("nonlinear", "prod")
def _product(call: Call, out: Value, context: Context) -> Frozen:
    """Each factor's term of the derivative gives the whole product. In the chord they share it."""
    source, axes = call["self"], reduced_axes(call)
    count = math.prod(source.shape[axis] for axis in axes)
    pull = vjp_of(lambda z: with_argument(call, out, context, source, z), context.numbers(source))
    slopes = pull(context.zeros(out.shape) + 1)
    total = summed_to(source.shape, axes, out.shape)
    if context.tangent:
        bias = (1 - count) * context.numbers(out)
        return Frozen([(source, scaled(source.shape, slopes) + total)], bias)
    return Frozen([(source, scaled(source.shape, slopes / count) + total)], curved=count > 1)


@rule("nonlinear", "cumprod")
def _running_product(call: Call, out: Value, context: Context) -> Frozen:
    form = derivative(call, out, context)
    if context.tangent:
        return form
    counts = (context.zeros(out.shape) + 1).cumsum(call["dim"])
    ((source, path),) = form.terms
    return Frozen([(source, path + scaled(out.shape, 1 / counts))], curved=bool(counts.max() > 1))


@spells("nansum")
def _sum_of_numbers(args: Arguments) -> Tensor:
    z = args["self"]
    return z.masked_fill(z.isnan(), 0).sum(args["dim"], args["keepdim"], dtype=args["dtype"])


@spells("_embedding_bag _embedding_bag_forward_only")
def _bags(args: Arguments) -> Tensor:
    indices, starts = args["indices"].long(), args["offsets"].long()
    if args["include_last_offset"]:
        starts = starts[:-1]
    positions = torch.arange(len(indices), device=indices.device)
    used = indices != args["padding_idx"]
    # Padding goes to a bag of its own, so that no shape depends on where it is.
    bags = (torch.bucketize(positions, starts, right=True) - 1).where(used, len(starts))
    rows = args["weight"][indices]
    if args["per_sample_weights"] is not None:
        rows = rows * args["per_sample_weights"][:, None]
    empty = rows.new_zeros(len(starts) + 1, rows.shape[1])
    mode = ("sum", "mean", "max")[args["mode"]]
    if mode == "max":
        places = bags[:, None].expand_as(rows)
        return empty.scatter_reduce(0, places, rows, "amax", include_self=False)[:-1]
    total = empty.index_add(0, bags, rows)
    sizes = bags.new_zeros(len(empty)).index_add(0, bags, torch.ones_like(bags)).clamp(min=1)
    return (total if mode == "sum" else total / sizes[:, None])[:-1]
