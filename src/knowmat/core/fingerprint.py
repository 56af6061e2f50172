"""A digest of the weights' contents. Version counters miss `.data` writes and fused optimisers."""

import torch
import xxhash
from torch import Tensor

_ROW_WORDS = 1021


def fingerprint(storages: list[Tensor]) -> str:
    """The digest of flat uint8 tensors. It waits once for each accelerator."""
    digest = xxhash.xxh3_128()
    far: dict[torch.device, list[Tensor]] = {}
    for data in storages:
        if data.is_cpu:
            digest.update(data.numpy().data)
        else:
            far.setdefault(data.device, []).extend(_word_sums(data))
    for parts in far.values():
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.hexdigest()


def _word_sums(data: Tensor) -> list[Tensor]:
    """Row and column sums of the words, so that only a thousandth leaves the accelerator."""
    whole = len(data) // (4 * _ROW_WORDS) * 4 * _ROW_WORDS
    if not whole:
        return [data]
    words = data[:whole].view(torch.int32).view(-1, _ROW_WORDS)
    sums = [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    return [*sums, data[whole:]]
