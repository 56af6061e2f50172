"""Hashes of contents. Stored files hold them, so they must never change."""

import json
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor


def digest(value: Any) -> str:
    """A hash of a JSON value."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def hash_tensor(hasher: xxhash.xxh3_64, tensor: Tensor) -> None:
    """Feed a tensor's dtype, shape and values to `hasher`, whatever its device and strides."""
    hasher.update(_described(tensor))
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    hasher.update(flat.view(torch.uint8).numpy().data)


def digest_tensors(*tensors: Tensor) -> str:
    """A hash of the tensors' dtypes, shapes and values."""
    hasher = xxhash.xxh3_64()
    for tensor in tensors:
        hash_tensor(hasher, tensor)
    return hasher.hexdigest()


def digest_array(array: np.ndarray) -> str:
    """`digest_tensors` of the array as a tensor, in far less time if it is small."""
    return xxhash.xxh3_64_hexdigest(_described_array(array.dtype, array.shape) + array.tobytes())


def _described(tensor: Tensor) -> bytes:
    return f"{tensor.dtype}{tuple(tensor.shape)}".encode()


@lru_cache(maxsize=16)
def _described_array(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    return _described(torch.from_numpy(np.empty(shape, dtype)))
