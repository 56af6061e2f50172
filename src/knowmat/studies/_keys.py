"""The keys that tasks' results are kept under. Folders on disk hold them, so they never change."""

from typing import Any

from torch import Tensor

from knowmat.core.hashing import digest, digest_tensors
from knowmat.models import LoadedModel


def task_key(name: str, depends: Any, digits: int = 8) -> str:
    """`name` with a hash of the JSON value `depends`, so that a result is reused only for that."""
    return f"{name} [{digest(depends)[:digits]}]"


def data_key(model: LoadedModel, *tensors: Tensor) -> str:
    """Part of the name of a task that gets tensors in place of samples."""
    return digest_tensors(*tensors) + model.fingerprint[:8]


def seed_from(*values: Any) -> int:
    return int(digest(values)[:8], 16)
