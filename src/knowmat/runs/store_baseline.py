"""`StoreBaseline`: what every matrix of a store is measured from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.core.attempts import first_success
from knowmat.core.given import Inputs
from knowmat.core.hashing import digest, digest_tensors
from knowmat.core.pytorch import map_only
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.runs.baseline import if_readable, read_baseline
from knowmat.runs.text_baseline import takes_text, text_baseline


@dataclass(frozen=True, eq=False)
class StoreBaseline:
    """It is read once, and goes to the workers with the recipe.

    Attributes:
        value: what `matrix` takes, on the CPU; or a text, which `for_sample` turns into that.
        words: for "measured from ...", or None for the matrix's own.
    """

    value: Any
    words: str | None = None
    is_text: bool = False

    @staticmethod
    def read(
        model: LoadedModel, given: Any, samples: Sequence[Sample], reading: Mapping[str, Any]
    ) -> "StoreBaseline":
        like = first_success(if_readable, samples) or samples[0]
        if isinstance(given, str) and takes_text(model, given, like.read()):
            return StoreBaseline(given, is_text=True)
        value, words, _ = read_baseline(model, given, like=like, **reading)
        # A view of a tensor is pickled with the whole storage.
        return StoreBaseline(map_only(Tensor, lambda t: t.detach().cpu().clone(), value), words)

    @property
    def is_shared(self) -> bool:
        """Whether it is the same for all inputs of one shape."""
        return not isinstance(self.value, str)

    def setting(self) -> Any:
        """Its entry in the manifest. Contents count, and not the name of the file they were in."""
        if isinstance(self.value, str):
            return self.value
        if isinstance(self.value, Real):
            return float(self.value) + 0.0  # So that −0 is 0.
        return f"contents {digest(_described(self.value))[:16]}"

    def for_sample(self, model: LoadedModel, sample: Sample, inputs: Inputs) -> "StoreBaseline":
        if not self.is_text:
            return self
        return StoreBaseline(*text_baseline(model, self.value, sample, inputs))


def _described(value: Any) -> Any:
    """JSON values that change with the contents."""
    if isinstance(value, Mapping):
        return {str(key): _described(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_described(item) for item in value]
    if isinstance(value, Tensor | np.ndarray):
        return digest_tensors(torch.as_tensor(value))
    return repr(value)
