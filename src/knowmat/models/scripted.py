"""file.pt: a TorchScript archive, from `torch.jit.save`."""

import warnings
import zipfile
from pathlib import Path

import torch
import xxhash
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput, first_line
from knowmat.core.outputs import Wrapper, logits_of
from knowmat.models.model import LoadedModel, Request
from knowmat.models.preprocessing import Preprocessing


class _Scripted(Wrapper):
    def __init__(self, wrapped: nn.Module) -> None:
        super().__init__()
        self.wrapped = wrapped
        if not wrapped.state_dict():  # Frozen weights are constants, which hides their dtype.
            self.register_buffer("like", torch.zeros(1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return logits_of(self.wrapped(x))


def load(request: Request) -> LoadedModel:
    """The scripted model, with a hash of its code and constants in place of a fingerprint."""
    path = Path(request.path(request.name))
    if not _is_torchscript(path):
        cause = "it is not a TorchScript file" if path.exists() else "there is no such file"
        raise InvalidInput(
            f"{request.name!r} does not name a model: {cause}. A checkpoint goes after --weights, "
            "with the model's name or a file.py:factory that builds it."
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch deprecates the format.
            module = torch.jit.load(path, map_location="cpu")
    except Exception as error:
        raise InvalidInput(
            f"Cannot load {path}: {first_line(error)}. If it uses another library's operators, "
            "import that and return torch.jit.load(path) in a file.py:factory."
        ) from error
    first = next((p for p in module.parameters() if p.ndim > 1), None)
    grey = first is not None and first.ndim == 4 and first.shape[1] == 1
    preprocessing = Preprocessing(channels=1 if grey else None)
    return LoadedModel(request.name, _Scripted(module), preprocessing, fingerprint=_code_hash(path))


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(member.endswith("/constants.pkl") for member in archive.namelist())


def _code_hash(path: Path) -> str:
    hasher = xxhash.xxh3_64()
    with zipfile.ZipFile(path) as archive:
        for member in sorted(archive.namelist()):
            if member.endswith(".py") or "/constants/" in member:
                hasher.update(archive.read(member))
    return hasher.hexdigest()
