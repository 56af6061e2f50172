"""file.pt2: a `torch.export` archive."""

import logging
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from knowmat.core.errors import InvalidInput, first_line
from knowmat.core.outputs import Wrapper, logits_of
from knowmat.models.model import LoadedModel, Request
from knowmat.models.preprocessing import Preprocessing


class _Exported(Wrapper):
    """An exported program, which has no eval mode and may take one batch size only."""

    def __init__(self, wrapped: nn.Module, batch: int | None) -> None:
        super().__init__()
        self.wrapped, self.batch = wrapped, batch

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        if self.batch is None or len(x) == self.batch:
            return logits_of(self.wrapped(x))
        padded = torch.cat([x, x.new_zeros(-len(x) % self.batch, *x.shape[1:])])
        return torch.cat([self.forward(part) for part in padded.split(self.batch)])[: len(x)]


def load(request: Request) -> LoadedModel:
    """The exported model, with its graph's text in place of a fingerprint."""
    path = request.existing_file(request.name)
    program = _read_program(path)
    wanted = program.graph_signature.user_inputs
    examples: list[Any] = [n.meta["val"] for n in program.graph.nodes if n.name in wanted]
    if len(wanted) != 1 or not examples or not examples[0].is_floating_point():
        raise InvalidInput(
            f"{path} does not take exactly one floating-point tensor. Export a wrapper that does."
        )
    shape = [side if isinstance(side, int) else None for side in examples[0].shape]
    preprocessing = Preprocessing()
    if len(shape) == 4:
        size = (shape[2], shape[3]) if shape[2] and shape[3] else None
        preprocessing = Preprocessing(size=size, resize=size, channels=shape[1])
    text = str(program.graph)
    if torch.device(request.device).type != "cpu":  # The graph names devices too.
        program = move_to_device_pass(program, str(request.device))
    module: nn.Module = _Exported(program.module(), shape[0] if len(shape) > 1 else None)
    return LoadedModel(request.name, module, preprocessing, fingerprint=text)


def _read_program(path: Path) -> Any:
    """The archive's program, read without unpickling anything but tensors."""
    try:
        with zipfile.ZipFile(path) as archive:
            objects = [m for m in archive.namelist() if "_obj_" in m.rpartition("/")[2]]
        if objects:
            raise ValueError(f"{objects[0]} is a pickled object, and unpickling can run code")
        with (
            patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),  # Or it unpickles in full.
            patch.object(logging.getLogger("torch.export"), "disabled", True),  # Logs tracebacks.
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.export.load(path)
    except Exception as error:
        raise InvalidInput(
            f"Cannot load {path}: {first_line(error)}. Write it with torch.export.save, from the "
            "version of PyTorch that is installed here."
        ) from error
