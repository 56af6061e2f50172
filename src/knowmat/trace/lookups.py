"""Integer inputs as columns: follows each entry to the embedding that it is looked up in.

Each entry has a stand-in, a real number equal to 1, and the vector that it fetches is multiplied by
that. So its column is the contribution of the vector.

To know which entry an index came from, each integer storage that holds entries has a shadow, which
numbers them from 1. Views need nothing, and a move is run on the shadows too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core import pytorch
from knowmat.core.errors import warn
from knowmat.trace.tape import Place, leaves

_BLURRED = -1  # In a shadow: made from the input's entries, but not from one of them.
_BAGS = {"_embedding_bag", "_embedding_bag_forward_only"}
_MOVES = {
    "cat", "stack", "index", "index_select", "gather", "take", "masked_select", "flip", "roll",
    "repeat", "constant_pad_nd", "masked_fill", "masked_scatter", "where", "index_put", "copy",
    "index_fill", "index_copy", "slice_scatter", "select_scatter", "fill", "zero", "clone",
    "_to_copy",
}  # fmt: skip
_MOVED = {"self", "tensors", "src", "source", "values", "other", "value"}


class Lookups:
    """Runs those operations of one recorded pass that read an integer input.

    Args:
        inputs: each integer tensor, and its stand-in.
        varies: whether a tensor depends on the model's input.
        depends_on: is told of a tensor whose numbers, or a reading of them, place the entries.
        scales: whether to multiply the vectors. The secant rule follows integers by itself.

    Attributes:
        used: the positions among `inputs` of those that were looked up.
        needs_float64: a table was in float64, and the stand-ins are not.
        made: index tensors that the recorder has not seen being made. They are no weights.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[Tensor, Tensor]],
        varies: Callable[[Tensor], bool],
        depends_on: Callable[..., None],
        scales: bool,
    ) -> None:
        self.used: set[int] = set()
        self.needs_float64 = False
        self.made: list[Tensor] = []
        self._varies, self._depends_on, self._scales = varies, depends_on, scales
        self._stand_ins = [stand_in for _, stand_in in inputs]
        # Each storage is kept alive beside its shadow, so that its key is not reused.
        self._shadows: dict[int | None, tuple[Tensor, Tensor]] = {}
        self._firsts = [1]
        with pytorch.without_modes():
            for ids, _ in inputs:
                self._firsts.append(self._firsts[-1] + ids.numel())
                self._write(
                    ids, torch.arange(*self._firsts[-2:], device=ids.device).view(ids.shape)
                )

    def close(self) -> None:
        """Let go of the recorder, and so of the pass's activations."""
        del self._varies, self._depends_on

    def follows(self, tensors: list[Tensor]) -> bool:
        return any(not t.is_floating_point() and self._is_followed(t) for t in tensors)

    def run(self, op: pytorch.Op, name: str, named: dict[str, Any]) -> Any:
        """Run an operation that is no view, given its arguments by name. The recorder is on."""
        if name in _BAGS and self._is_lookup(named["weight"], named["indices"]):
            return self._bags(op, named)
        table, indices, axis = _lookup_in(name, named)
        if self._is_lookup(table, indices) and (name == "embedding" or _is_parameter(table)):
            assert indices is not None
            return self._scaled(pytorch.call_by_name(op, named), indices, axis)
        with pytorch.without_modes():
            shadow = self._shadow_after(op, name, named)
        result = pytorch.call_by_name(op, named)
        with pytorch.without_modes():
            for tensor in leaves(result, Tensor):
                is_alias = self._is_followed(tensor) and not pytorch.schema(op).is_mutable
                if is_integer(tensor) and not is_alias:
                    self._write(tensor, shadow)
        return result

    def _is_lookup(self, table: Tensor | None, indices: Tensor | None) -> bool:
        if table is None or indices is None or not table.is_floating_point():
            return False
        return self._is_followed(indices) and not self._varies(table)

    def _scaled(self, vectors: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """The vectors, each times the stand-in of its index. Their axes start at `axis`."""
        factor: Tensor | None = None
        for number, mine, entries in self._entries(indices):
            stand_in = self._stand_ins[number]
            self.needs_float64 |= vectors.dtype == torch.float64 != stand_in.dtype
            if not self._scales:
                continue
            own = stand_in.reshape(-1).to(vectors.device, vectors.dtype)[entries]
            if mine is None:
                factor = own
            else:
                factor = own.where(mine, torch.ones_like(own) if factor is None else factor)
        if factor is None:
            return vectors
        return vectors * factor.view(*indices.shape, *(1,) * (vectors.ndim - indices.ndim - axis))

    def _entries(self, indices: Tensor) -> list[tuple[int, Tensor | None, Tensor]]:
        """For each input that gave indices: which they are, unless all, and their entries."""
        found = []
        with pytorch.without_modes():
            shadow = self._read(indices)
            if self._scales and (shadow == _BLURRED).any():
                warn(
                    f"{Place.here('embedding')} looks up numbers that are each computed from "
                    "several entries of the integer inputs, so their vectors go to the bias "
                    "column. To give them columns, compute those numbers outside the model and "
                    "pass them in."
                )
            for number in range(len(self._stand_ins)):
                first, end = self._firsts[number : number + 2]
                mine = (first <= shadow) & (shadow < end)
                if mine.any():
                    entries = ((shadow - first) * mine).contiguous()
                    found.append((number, None if mine.all() else mine, entries))
                    self.made += [mine, entries]
                    self.used.add(number)
        return found

    def _bags(self, op: pytorch.Op, named: dict[str, Any]) -> Any:
        """The same bags, from a table that has one scaled row for each index."""
        indices, padding = named["indices"], named["padding_idx"]
        vectors = self._scaled(torch.embedding(named["weight"], indices), indices)
        rows = torch.arange(len(indices), dtype=indices.dtype, device=indices.device)
        if padding >= 0:
            vectors = torch.cat([vectors, vectors.new_zeros(1, vectors.shape[1])])
            rows, padding = rows.masked_fill(indices == padding, len(rows)), len(rows)
        changed = {"weight": vectors, "indices": rows, "padding_idx": padding}
        return pytorch.call_by_name(op, named | changed)

    def _shadow_after(self, op: pytorch.Op, name: str, named: dict[str, Any]) -> Tensor | int:
        table, indices, axis = _lookup_in(name, named)
        if table is not None and indices is not None and not self._is_followed(table):
            # A table of integers renumbers the entries.
            return self._read(indices).view(*indices.shape, *(1,) * (table.ndim - axis - 1))
        tensors = leaves(list(named.values()), Tensor)
        if name in _MOVES and "out" not in named:
            moved = {key: self._shadows_of(item) for key, item in named.items() if key in _MOVED}
            if "dtype" in named:
                moved["dtype"] = None
            for choice in leaves([item for key, item in named.items() if key not in moved], Tensor):
                self._depends_on(choice)
            return pytorch.call_by_name(op, named | moved)
        followed = [tensor for tensor in tensors if self._is_followed(tensor)]
        is_pointwise = torch.Tag.pointwise in op.tags
        if not is_pointwise or (name == "mul" and sum(t.ndim > 0 for t in tensors) > 1):
            # Zeros and ones that are summed, or that multiply another tensor, are a mask.
            for tensor in followed:
                self._depends_on(tensor, _is_mask)
            followed = [tensor for tensor in followed if not _is_mask(tensor)]
        if not followed or name.startswith("new_") or name.endswith("_like"):
            return 0
        if not is_pointwise:
            return _BLURRED
        shadow, *others = map(self._read, followed)
        for other in others:
            agree = (shadow == other) | (shadow == 0) | (other == 0)
            shadow = torch.where(agree, shadow | other, _BLURRED)
        return shadow.clone()

    def _shadows_of(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._shadows_of(part) for part in item]
        return self._read(item).clone() if isinstance(item, Tensor) else 0

    def _is_followed(self, tensor: Tensor) -> bool:
        return pytorch.storage_key(tensor) in self._shadows

    def _read(self, tensor: Tensor) -> Tensor:
        kept, shadow = self._shadows.get(pytorch.storage_key(tensor), (None, None))
        if kept is None or shadow is None or kept.element_size() != tensor.element_size():
            return torch.zeros(tensor.shape, dtype=torch.long, device=tensor.device)
        return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _write(self, tensor: Tensor, shadow: Tensor | int) -> None:
        if not self._is_followed(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            zeros = torch.zeros(size, dtype=torch.long, device=tensor.device)
            self._shadows[pytorch.storage_key(tensor)] = tensor, zeros
        self._read(tensor).copy_(torch.as_tensor(shadow))


def is_integer(tensor: Tensor) -> bool:
    other = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
    return not other and pytorch.storage_key(tensor) is not None


def _is_mask(tensor: Tensor) -> bool:
    return not ((tensor < 0) | (tensor > 1)).any()


def _lookup_in(name: str, named: dict[str, Any]) -> tuple[Tensor | None, Tensor | None, int]:
    """The table, the indices and the table's axis, if the operation fetches whole rows."""
    if name == "embedding":
        return named["weight"], named["indices"], 0
    if name == "index_select":
        return named["self"], named["index"], named["dim"] % max(1, named["self"].ndim)
    if name == "index":
        given = [(axis, index) for axis, index in enumerate(named["indices"]) if index is not None]
        if len(given) == 1 and is_integer(given[0][1]):
            return named["self"], given[0][1], given[0][0]
    return None, None, 0


def _is_parameter(table: Tensor | None) -> bool:
    """Other tensors that are indexed, such as a table of cosines, are no embeddings."""
    return isinstance(table, nn.Parameter) or isinstance(pytorch.base_of(table), nn.Parameter)
