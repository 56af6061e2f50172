"""Whether any operation of a batched pass lets one sample affect another.

In a storage, the samples take turns in blocks of equal size. A tensor's strides then show which of
its axes runs over the samples, if one does. Each operation must leave that axis alone. One that is
not known to do so counts as mixing them, which only costs a pass for each sample.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from knowmat.core.pytorch import storage_key
from knowmat.trace.tape import leaves

# These act on each entry alone, though PyTorch does not tag them so.
_ON_EACH_ENTRY = {
    "_to_copy", "copy", "clone", "where", "masked_fill", "hardswish", "log_sigmoid_forward",
    "_prelu_kernel", "rrelu_with_noise", "floor_divide", "fill", "bucketize",
}  # fmt: skip
# These act on each entry of their first axis alone. A name may have a prefix or a suffix.
_ON_EACH_SAMPLE = (
    "convolution", "pool", "upsample", "reflection_pad", "replication_pad", "group_norm",
    "shuffle", "im2col", "col2im", "grid_sampler", "scaled_dot_product",
)  # fmt: skip
_DATA = {"self", "input", "grid", "x1", "query", "key", "value", "attn_mask", "attn_bias"}
# These act along their `dim` alone.
_ALONG_DIM = {
    "sum", "nansum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all",
    "var", "std", "var_mean", "std_mean", "linalg_vector_norm", "logsumexp", "median", "_softmax",
    "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp",
    "sort", "topk", "flip", "roll", "gather", "scatter", "scatter_add", "cat", "index_select",
    "_fft_r2c", "_fft_c2c", "_fft_c2r",
}  # fmt: skip


class Turns(NamedTuple):
    """Along `axis`, each sample in turn has `run` entries."""

    axis: int
    run: int


class Samples:
    """Follows `count` samples, which lie along the first axis of `batch`."""

    def __init__(self, batch: Tensor) -> None:
        self.count, self.mixed = len(batch), False
        self._blocks: dict[int | None, int] = {}  # In bytes. 0 where no axis is known.
        self._place(batch, Turns(0, 1))

    def turns_of(self, tensor: Tensor) -> Turns | None:
        """None if it holds no sample's numbers, or if no axis runs over them, which mixes them."""
        block = self._blocks.get(storage_key(tensor))
        if block is None:
            return None
        size, period = tensor.element_size(), block * self.count
        axes = [
            (axis, length, stride * size)
            for axis, (length, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True))
            if length > 1 and block and stride * size % period
        ]
        reach = sum((length - 1) * stride for _, length, stride in axes)
        for axis, length, stride in axes:
            others = tensor.storage_offset() * size % period + reach - (length - 1) * stride
            if block % stride == 0 and length * stride % period == 0 and others < stride:
                return Turns(axis, block // stride)
        self.mixed |= tensor.numel() > 0
        return None

    def are_in_order(self, tensor: Tensor) -> bool:
        """Whether no samples were mixed, and `tensor.reshape(count, -1)` has a row for each."""
        turns = self.turns_of(tensor)
        if turns is None or self.mixed:
            return False
        is_first = all(length == 1 for length in tensor.shape[: turns.axis])
        return is_first and tensor.shape[turns.axis] == self.count * turns.run

    def follow(
        self, name: str, pointwise: bool, named: Mapping[str, Any], results: Sequence[Tensor]
    ) -> None:
        """Note an operation that is no view, given the arguments that it reads."""
        inputs = [
            (key, tensor, turns)
            for key, item in named.items()
            for tensor in leaves(item, Tensor)
            if (turns := self.turns_of(tensor))
        ]
        if not inputs:
            for tensor in results:  # A constant that is written into one sample sets it apart.
                self.turns_of(tensor)
        elif results:
            rank = results[0].ndim
            found = set()
            for key, tensor, turns in inputs:
                axis = _axis_after(name, pointwise, named, key, tensor, turns.axis, rank)
                found.add((axis, turns.run, tensor.shape[turns.axis]))
            axis, run, length = found.pop()
            if found or axis is None or results[0].shape[axis : axis + 1] != (length,):
                self.mixed = True
                return
            for tensor in results:
                fits = tensor.ndim == rank and tensor.shape[axis] == length
                self._place(tensor, Turns(axis, run) if fits else None)

    def follow_twins(self, twins: Sequence[Any], results: Sequence[Tensor]) -> None:
        """Note an operation whose spelling gave `twins`."""
        for slot, tensor in enumerate(results):
            twin = twins[slot] if slot < len(twins) else None
            if isinstance(twin, Tensor) and twin.shape == tensor.shape:
                self._place(tensor, self.turns_of(twin))
            else:
                self._place(tensor, None)

    def _place(self, tensor: Tensor, turns: Turns | None) -> None:
        block = (
            0 if turns is None else tensor.stride(turns.axis) * turns.run * tensor.element_size()
        )
        if tensor.numel():
            self.mixed |= self._blocks.setdefault(storage_key(tensor), block) != block


def _axis_after(
    name: str,
    pointwise: bool,
    named: Mapping[str, Any],
    key: str,
    tensor: Tensor,
    axis: int,
    rank: int,
) -> int | None:
    """Where the samples of the argument `key` are in a result of this rank. None if they mix."""
    behind = tensor.ndim - 1 - axis  # How many axes follow theirs.
    if pointwise or (name in _ON_EACH_ENTRY and key != "boundaries"):
        return rank - 1 - behind
    if name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv"):
        is_second = key in ("mat2", "batch2")
        is_term = key == "self" and "add" in name
        is_summed = key == "vec" or (behind == (1 if is_second else 0) and not is_term)
        return None if is_summed else rank - 1 - behind if is_term else axis
    if name in _ALONG_DIM and (name, key) != ("index_select", "index"):
        dims = named.get("dim", named.get("dims"))
        dims = [d % tensor.ndim for d in ([dims] if isinstance(dims, int) else dims or ())]
        if not dims or axis in dims:
            return None
        return axis if rank == tensor.ndim else axis - sum(dim < axis for dim in dims)
    if name == "stack":
        return axis + (named["dim"] % rank <= axis)
    return axis if _keeps_axis(name, named, key, axis, behind) else None


def _keeps_axis(name: str, named: Mapping[str, Any], key: str, axis: int, behind: int) -> bool:
    if key not in _DATA and (name, key) != ("embedding", "indices"):
        return False
    if "batch_norm" in name:
        return axis == 1 or not named.get("training")
    if "normalized_shape" in named:
        return behind >= len(named["normalized_shape"])
    if name == "constant_pad_nd":
        return not any(named["pad"][2 * behind : 2 * behind + 2])
    if name == "index":
        indices = named["indices"]
        return all(index is None for index in indices[: axis + 1]) and _adjoin(indices)
    if name == "repeat":
        return len(named["repeats"]) == axis + 1 + behind and named["repeats"][axis] == 1
    if name in ("tril", "triu", "_cdist_forward"):
        return behind > (0 if key == "x1" else 1)
    return name == "embedding" or (
        axis == 0 and "::" not in name and any(word in name for word in _ON_EACH_SAMPLE)
    )


def _adjoin(indices: Sequence[Tensor | None]) -> bool:
    """Indices with a gap between them move their axes to the front."""
    given = [axis for axis, index in enumerate(indices) if index is not None]
    return given[-1] - given[0] + 1 == len(given)
