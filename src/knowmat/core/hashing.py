"""Hashes of contents. Stored files hold them, so they must never change."""

import json
from typing import Any

import torch
import xxhash
from torch import Tensor


def digest(value: Any) -> str:
    """A hash of a JSON value."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def hash_tensor(hasher: xxhash.xxh3_64, tensor: Tensor) -> None:
    """Feed a tensor's dtype, shape and values to `hasher`, whatever its device and strides."""
    hasher.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    hasher.update(flat.view(torch.uint8).numpy().data)


def digest_tensors(*tensors: Tensor) -> str:
    """A hash of the tensors' dtypes, shapes and values."""
    hasher = xxhash.xxh3_64()
    for tensor in tensors:
        hash_tensor(hasher, tensor)
    return hasher.hexdigest()
