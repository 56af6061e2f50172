"""A digest of the weights' contents. Version counters miss `.data` writes and fused optimisers."""

import torch
import xxhash
from torch import Tensor

_SIDE = 1021


def fingerprint(storages: list[Tensor]) -> str:
    """The digest of flat uint8 tensors."""
    digest = xxhash.xxh3_128()
    for data in storages:
        digest.update((data if data.device.type == "cpu" else _folded(data)).numpy().data)
    return digest.hexdigest()


def _folded(data: Tensor) -> Tensor:
    """Row and column sums of the words, so that only a thousandth leaves the accelerator."""
    whole = len(data) // (4 * _SIDE) * 4 * _SIDE
    words = data[:whole].view(torch.int32).view(-1, _SIDE)
    sums = [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    return torch.cat([*sums, data[whole:]]).cpu()
