"""Knowing a model again: by its operations on one input, and by its outputs."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from knowmat.core.attempts import Failure, attempt
from knowmat.core.errors import StoreError
from knowmat.core.given import Given, Inputs
from knowmat.core.pytorch import map_only
from knowmat.models import LoadedModel
from knowmat.runs.operations import Change, Operations, change_since, record
from knowmat.runs.values import pack, unpack
from knowmat.store import tensor_file
from knowmat.store.tensor_file import TensorFile

ELSEWHERE = "Nothing was overwritten. Choose another folder"

_KIND = "a model's operations"


class Witness(NamedTuple):
    """An input, and the operations that a model ran on it."""

    x: Any
    operations: Operations

    @staticmethod
    def of(model: LoadedModel, x: Inputs) -> "Witness":
        return Witness(x, _operations(model, x))

    @staticmethod
    def from_plain(plain: Any) -> "Witness":
        return Witness(plain[0], Operations.of(plain[1]))

    @staticmethod
    def read(path: Path, run: str) -> "Witness | None":
        """None unless the file is sound, and belongs to the store whose manifest is `run`."""
        with suppress(StoreError):
            file = TensorFile(path, _KIND, "")
            if file.content["run"] == run:
                return Witness.from_plain(unpack(file.content["witness"], file.read))
        return None

    def write(self, path: Path, run: str) -> None:
        """An input that no file can hold leaves none, and the store is checked by its outputs."""
        with suppress(TypeError, KeyError):
            tree, tensors = pack(self)
            content, layout = {"run": run, "witness": tree}, tensor_file.layout_of(tensors)
            tensor_file.write(path, _KIND, content, layout, tensors.values())

    def change(self, model: LoadedModel) -> Change | None:
        return change_since(self.operations, lambda: _operations(model, self.x))


def _operations(model: LoadedModel, x: Inputs) -> Operations:
    device = model.to_device(torch.zeros(0)).device
    tree = x if isinstance(x, Tensor | tuple) else dict(x)
    given = Given(map_only(Tensor, lambda tensor: tensor.to(device), tree))
    args, kwargs = given.arguments({})
    return record(lambda: model.module(*args, **kwargs), list(given.tensors.values()))


def another_model(folder: object, model: str, how: str) -> StoreError:
    return StoreError(
        f"{folder} holds the results of another model called {model}: {how}. {ELSEWHERE}, or "
        "restore the earlier code."
    )


def check_same_model(
    folder: object, model: str, name: str, x: Inputs, old: Tensor, logits: Callable[..., Tensor]
) -> None:
    """Refuse a model whose `logits(x)` are no longer `old`, as after an edit to its code."""
    now = attempt(logits, x)
    if isinstance(now, Failure):
        raise StoreError(
            f"{folder} holds results for {name}, but this model fails on that input: "
            f"{now.reason.rstrip('.')}. {ELSEWHERE} if the model has changed."
        )
    if not same_outputs(old, now, dtype_of(x, old)):
        how = f"it has the same weights, but gave {name} other outputs than this one does"
        raise another_model(folder, model, how)


def dtype_of(x: Inputs, logits: Tensor) -> torch.dtype:
    return x.dtype if isinstance(x, Tensor) else logits.dtype


def same_outputs(old: Tensor, now: Tensor, dtype: torch.dtype, share: float = 1e-3) -> bool:
    """Whether they differ by no more than rounding: by default another device's, with TF32 off."""
    old, now = old.cpu().double(), now.cpu().double()
    # Entry by entry, so that a class masked with a huge logit does not excuse the others.
    size = old.abs()
    allowed = share * size.clamp(min=size.median()) + 16 * torch.finfo(dtype).eps * size.max()
    return old.shape == now.shape and bool(((now - old).abs() <= allowed).all())
