"""Operations that only move numbers: concatenation, padding, indexing, shuffles."""

import math
from functools import partial

import torch
from torch import Tensor

from knowmat.core.pytorch import wide_device
from knowmat.quiver import Adjoint, Arrow, Gather, Shape, View
from knowmat.trace.rules.affine import linear
from knowmat.trace.rules.base import Context, refusal, reshaped, rule, scaled
from knowmat.trace.tape import Call, Frozen, Term, Value


def placed(source: Shape, target: Shape, corner: list[int]) -> list[Arrow]:
    """Put the source into zeros of shape `target`, starting at `corner`."""
    box = tuple(slice(first, first + size) for first, size in zip(corner, source, strict=True))
    return [] if source == target else [Adjoint.of(View.of(target, lambda t: t[box]))]


@rule("affine", "cat stack")
def _cat(call: Call, out: Value, context: Context) -> Frozen:
    axis = call["dim"] % len(out.shape)
    terms: list[Term] = []
    bias, first = None, 0
    for part in call["tensors"]:
        if not math.prod(part.shape):
            continue
        size = part.shape[axis] if call.name == "cat" else 1
        shape = (*out.shape[:axis], size, *out.shape[axis + 1 :])
        if part.varying:
            corner = [first if a == axis else 0 for a in range(len(shape))]
            terms.append((part, reshaped(part.shape, shape) + placed(shape, out.shape, corner)))
        else:
            bias = context.zeros(out.shape) if bias is None else bias
            bias.narrow(axis, first, size).copy_(part.tensor.reshape(shape))
        first += size
    return Frozen(terms, bias)


@rule("affine", "constant_pad_nd")
def _pad(call: Call, out: Value, context: Context) -> Frozen:
    source, pad = call["self"], call["pad"]
    if call["value"] != 0 or min(pad, default=0) < 0:
        return moved(call, out, context)
    corner = [0] * (len(out.shape) - len(pad) // 2) + list(pad[::2][::-1])
    return Frozen([(source, placed(source.shape, out.shape, corner))])


@rule("affine", "index_put _index_put_impl _unsafe_index_put scatter put")
def _put(call: Call, out: Value, context: Context) -> Frozen:
    reduce = call.args.get("reduce")
    if call.args.get("accumulate") or (reduce == "add" and "src" in call.args):
        return linear(call, out, context)
    if reduce is not None:
        raise refusal(call.place, f" with reduce={reduce!r}")
    return moved(call, out, context)


@rule(
    "affine",
    """index _unsafe_index index_select gather take masked_select embedding flip roll rot90 repeat
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d pixel_shuffle
    pixel_unshuffle channel_shuffle native_channel_shuffle im2col tril triu diag_embed block_diag
    slice_scatter select_scatter diagonal_scatter masked_scatter index_copy index_fill
    max_unpool2d max_unpool3d narrow_copy view_copy permute_copy transpose_copy t_copy expand_copy
    slice_copy select_copy squeeze_copy unsqueeze_copy unfold_copy diagonal_copy split_copy
    split_with_sizes_copy unbind_copy _pack_padded_sequence""",
)
def moved(call: Call, out: Value, context: Context) -> Frozen:
    """Each output number is one input number or a constant. Running it on labels shows which."""
    device = wide_device(context.device)  # Labels need float64.
    slot = call.outputs.index(out)

    def labelled(source: Value | None, value: Value) -> Tensor:
        if value is source:
            count = math.prod(value.shape)
            return torch.arange(1, count + 1, dtype=torch.float64, device=device).view(value.shape)
        if value.varying:
            return torch.zeros(value.shape, dtype=torch.float64, device=device)
        if value.dtype.is_floating_point:
            return value.tensor.to(device).double()
        # Lengths have to be on the CPU, wherever the numbers are.
        return value.tensor if value.tensor.is_cpu else value.tensor.to(device)

    constants = call.run(partial(labelled, None))[slot]
    terms: list[Term] = []
    for source in call.varying:
        labels = call.run(partial(labelled, source))[slot].detach()
        taken = (labels != constants) & (constants == 0)
        index = torch.where(taken, labels - 1, 0).long().to(context.device)
        mask = [] if taken.all() else scaled(out.shape, taken.to(context.device))
        terms.append((source, [Gather(source.shape, out.shape, index), *mask]))
    needed = constants.requires_grad or constants.any()
    return Frozen(terms, constants.to(context.dtype).to(context.device) if needed else None)
