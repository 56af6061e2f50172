"""A prepared model's own copies of its weights, which nothing can change."""

from collections.abc import Iterable

import torch
from torch import Tensor

from knowmat.core.errors import TooLarge
from knowmat.core.memory import free_memory, readable
from knowmat.core.pytorch import storage_key
from knowmat.quiver.packing import Packing

# Beside its copy, a weight is packed once for the forward pass and once for pulls.
COPIES = 3


class Weights:
    """Storages are given as flat bytes, as in `Tape.weights`.

    Attributes:
        packing: None if the memory had no room for packed weights.
    """

    def __init__(self) -> None:
        self._copies: dict[int | None, Tensor] = {}
        self._own: set[int | None] = set()
        self.packing: Packing | None = Packing(self._own)

    def copy(self, storages: Iterable[Tensor]) -> None:
        """The caller keeps them alive, so that their keys are not reused."""
        new = [data for data in storages if storage_key(data) not in self._copies]
        for device in {data.device for data in new}:
            size, free = sum(len(d) for d in new if d.device == device), free_memory(device)
            if size > free:
                raise TooLarge(
                    f"Preparing copies the model's weights, which need {readable(size)}, and "
                    f"{readable(free)} of memory is free. Pass the model itself."
                )
            if 2 * COPIES * size > free:
                self.packing = None
        with torch.inference_mode(False):
            for data in new:
                self._copies[storage_key(data)] = copy = data.clone()
                self._own.add(storage_key(copy))

    def own(self, tensor: Tensor) -> Tensor:
        """The same view of the copy, if its storage has one."""
        if (copy := self._copies.get(storage_key(tensor))) is None:
            return tensor
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        own = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return own.set_(copy.untyped_storage(), *geometry)
