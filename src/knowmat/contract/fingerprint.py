"""A digest of the weights' contents. Version counters miss `.data` writes and fused optimisers."""

import torch
import xxhash
from torch import Tensor

_ROW_WORDS = 1021


def fingerprint(storages: list[Tensor]) -> str:
    """The digest of flat uint8 tensors."""
    digest = xxhash.xxh3_128()
    for data in storages:
        digest.update((data if data.device.type == "cpu" else _word_sums(data)).numpy().data)
    return digest.hexdigest()


def _word_sums(data: Tensor) -> Tensor:
    """Row and column sums of the words, so that only a thousandth leaves the accelerator."""
    whole = len(data) // (4 * _ROW_WORDS) * 4 * _ROW_WORDS
    words = data[:whole].view(torch.int32).view(-1, _ROW_WORDS)
    sums = [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    return torch.cat([*sums, data[whole:]]).cpu()
