"""The user's own model: a factory in a Python file, or a `torch.export` archive."""

import ast
import importlib.util
import logging
import os
import sys
import traceback
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.models.model import LoadedModel, ModelSpec
from knowmat.models.preprocessing import Preprocessing

# The modules and packages that model files have imported from beside them, with the folder.
_NEIGHBOURS: dict[str, Path] = {}


def load(spec: ModelSpec) -> LoadedModel:
    """The model as built, with its source code in place of a fingerprint."""
    file, _, factory = spec.name.rpartition(":")
    if spec.name.endswith(".py"):
        raise InvalidInput(f"Name the function that builds the model, as in {spec.name}:build.")
    if not spec.name.endswith(".pt2") and not file.endswith(".py"):
        checkpoint = spec.name.endswith((".pt", ".pth", ".ckpt", ".bin", ".safetensors"))
        raise InvalidInput(
            f"{spec.name!r} does not name a model. Write timm:NAME, torchvision:NAME, hf:NAME, "
            "file.py:factory or file.pt2." + " A checkpoint goes after --weights." * checkpoint
        )
    path = Path(spec.path(spec.name if spec.name.endswith(".pt2") else file))
    if not path.is_file():
        raise InvalidInput(f"There is no model file {path}. Check the path.")
    if path.suffix == ".pt2":
        return _exported(spec.name, path)
    # What the file prints would spoil the output of --json.
    with redirect_stdout(sys.stderr), _importing_from(path.parent.resolve()):
        module = _built(path, factory)
    # Through the syntax tree, so that editing a comment does not make it another model.
    code = f"{factory}\n{ast.unparse(ast.parse(path.read_bytes()))}"
    return described(spec.name, module, code)


def described(name: str, module: nn.Module, fingerprint: str) -> LoadedModel:
    """With its `class_names`, on unresized pixels in [0, 1]; grey if its first layer is."""
    names = getattr(module, "class_names", ())
    if isinstance(names, Mapping):
        names = [names.get(i, names.get(str(i), f"class {i}")) for i in range(len(names))]
    names = tuple(map(str, names)) if isinstance(names, Iterable) else ()
    first = next((m for m in module.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)
    grey = isinstance(first, nn.Conv2d) and first.in_channels == 1
    return LoadedModel(
        name, module, Preprocessing(channels=1 if grey else None), names, fingerprint
    )


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let a model file import its neighbours, and not another model's of the same names."""
    for top in [top for top, home in _NEIGHBOURS.items() if home != folder]:
        del _NEIGHBOURS[top]
        for name in [name for name in sys.modules if name.partition(".")[0] == top]:
            del sys.modules[name]
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:
            top = name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
            if top not in before and (
                file == folder / f"{top}.py" or file.is_relative_to(folder / top)
            ):
                _NEIGHBOURS[top] = folder


def _built(path: Path, factory: str) -> nn.Module:
    name = f"_knowmat_model_{xxhash.xxh32_hexdigest(os.fsencode(path))}"
    source = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    source.__file__ = str(path)
    sys.modules[name] = source  # Dataclasses and pickle look classes up here.
    try:
        # Compiled here because an import would trust bytecode cached within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(source))
        if not hasattr(source, factory):
            own = [k for k, v in vars(source).items() if getattr(v, "__module__", None) == name]
            raise InvalidInput(
                f"{path} defines no {factory!r}. Name a function or class that builds the model "
                f"with no arguments; the file has: {', '.join(own) or 'none'}."
            )
        found = getattr(source, factory)
        module = found() if callable(found) and not isinstance(found, nn.Module) else found
    except KnowmatError:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{path}, line {frames[-1].lineno}" if frames else str(path)
        raise InvalidInput(
            f"Building the model failed in {place}: {type(error).__name__}: {error}. The file must "
            f"import cleanly, and {factory}() must need no arguments."
        ) from error
    if not isinstance(module, nn.Module):
        raise InvalidInput(
            f"{factory} in {path} gave a {type(module).__name__}. Return a torch.nn.Module."
        )
    return module


class _Exported(nn.Module):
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
            return self._logits(x)
        padded = torch.cat([x, x.new_zeros(-len(x) % self.batch, *x.shape[1:])])
        return torch.cat([self._logits(part) for part in padded.split(self.batch)])[: len(x)]

    def _logits(self, x: Tensor) -> Tensor:
        output = self.wrapped(x)
        if isinstance(output, dict):
            return output["logits"]
        return output[0] if isinstance(output, tuple | list) else output


def _exported(name: str, path: Path) -> LoadedModel:
    try:
        with zipfile.ZipFile(path) as archive:
            objects = [m for m in archive.namelist() if "_obj_" in m.rpartition("/")[2]]
        if objects:
            raise ValueError(f"{objects[0]} is a pickled object, and unpickling can run code")
        with _tensors_only():
            program = torch.export.load(path)
    except Exception as error:
        reason = str(error).partition("\n")[0][:200].rstrip(". ")
        raise InvalidInput(
            f"Cannot load {path}: {reason}. Write it with torch.export.save, from the version of "
            "PyTorch that is installed here."
        ) from error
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
        preprocessing = Preprocessing(size, size, channels=shape[1])
    module: nn.Module = _Exported(program.module(), shape[0] if len(shape) > 1 else None)
    return LoadedModel(name, module, preprocessing, (), str(program.graph))


@contextmanager
def _tensors_only() -> Iterator[None]:
    """`torch.export.load` falls back to full unpickling unless this variable forbids it."""
    variable, log = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", logging.getLogger("torch.export")
    value, disabled = os.environ.get(variable), log.disabled
    os.environ[variable], log.disabled = "1", True  # It logs a traceback for a damaged file.
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.disabled = disabled
        del os.environ[variable]
        if value is not None:
            os.environ[variable] = value
