"""A checkpoint's state dict, and the choice among several: FILE, or FILE:KEY."""

import argparse
import os
import pickle
import re
import shlex
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, cast

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.serialization import safe_globals

from knowmat.core.errors import InvalidInput

_HOLDERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "module", "weights")
TRAINING_ONLY = re.compile(r"[^.]*(criteri|loss|metric)", re.IGNORECASE)
_NO_WEIGHTS = re.compile(r"sched|scaler|rng|random|hyper|hparams|loops", re.IGNORECASE)


@dataclass(frozen=True)
class State:
    """The weights that were taken from a file.

    Attributes:
        key: where they lie in it, as FILE:KEY names that. Empty at the top.
        others: the keys of its other weights, unless the user chose.
        is_chosen: the user named the key.
    """

    entries: dict[str, Any]
    file: str
    key: str
    others: list[str]
    is_chosen: bool

    def option(self, prefix: str = "", dropped: Iterable[str] = ()) -> str:
        """What to write to take the entries that start with `prefix`, or to leave some out."""
        parts = [_joined(self.key, prefix), *(f"-{name}" for name in dropped)]
        return option(self.file, ",".join(filter(None, parts)))


def read_state(weights: str) -> State:
    """From a safetensors or PyTorch file. No code in the file is ever run.

    Args:
        weights: FILE, or FILE:KEY,-NAME,... KEY is a path through dicts and along the weights'
            names, joined by dots. Each NAME is left out.
    """
    ends = [len(weights), *(colon.start() for colon in re.finditer(":", weights))]
    file = next((weights[:end] for end in ends if os.path.isfile(weights[:end])), weights)
    wanted, *dropped = re.split(r"(?:^|,)-", weights[len(file) + 1 :])
    checkpoint = _read_checkpoint(file)
    entries, key, rest = _state_dict(checkpoint, wanted, file)
    every = [name for name in _weight_sets(checkpoint) if name != key]
    if rest:
        inside = {k[len(rest) + 1 :]: v for k, v in entries.items() if k.startswith(f"{rest}.")}
        if not inside:
            tops = dict.fromkeys(name.partition(".")[0] for name in entries)
            known = [*every, *filter(None, [key]), *tops]
            raise InvalidInput(
                f"{file} holds no weights under {wanted!r}. Name one of {_some(known)}."
            )
        entries, key = inside, _joined(key, rest)
    for name in dropped:
        if not (gone := [k for k in entries if f"{k}.".startswith(f"{name}.")]):
            raise InvalidInput(f"{file} holds no {name!r} to leave out. Check the name.")
        entries = {k: value for k, value in entries.items() if k not in gone}
    return State(entries, file, key, [] if wanted else every, bool(wanted))


def _state_dict(found: Any, wanted: str, file: str) -> tuple[dict[str, Any], str, str]:
    """Follow `wanted` through the dicts, or else the usual keys: (dict, its key, what is left)."""
    key = ""
    while isinstance(found, Mapping):
        dicts = {str(name): value for name, value in found.items() if isinstance(value, Mapping)}
        named = [name for name in dicts if wanted and f"{wanted}.".startswith(f"{name}.")]
        steps = named or [name for name in _HOLDERS if name in dicts]
        if not steps and any(isinstance(value, Tensor) for value in found.values()):
            return {str(name): value for name, value in found.items()}, key, wanted
        steps = steps or [name for name, value in dicts.items() if any(_weight_sets({name: value}))]
        if not steps:
            break
        if len(steps) > 1 and not named and steps[0] not in _HOLDERS:
            raise InvalidInput(
                f"{file} holds several state dicts, under {_some(steps)}. Choose one, as in "
                f"{option(file, _joined(key, steps[0]))}."
            )
        found, key = dicts[steps[0]], _joined(key, steps[0])
        wanted = wanted[len(steps[0]) + 1 :] if named else wanted
    where = f"under {key!r}" if key else "at the top or under a key such as 'state_dict' or 'model'"
    raise InvalidInput(
        f"{file} holds no state dict {where}. Save one with torch.save(model.state_dict(), path)."
    )


def _weight_sets(checkpoint: Mapping[Any, Any]) -> Iterator[str]:
    """The keys of the dicts and lists inside that hold weights, and no optimiser's state."""
    for name, value in checkpoint.items():
        if _NO_WEIGHTS.search(str(name)) or TRAINING_ONLY.match(str(name)):
            continue
        if isinstance(value, Mapping) and "param_groups" in value:
            continue
        items = value.values() if isinstance(value, Mapping) else value
        if isinstance(value, Mapping | list) and any(map(is_weight, items)):
            yield str(name)
        elif isinstance(value, Mapping):
            yield from (f"{name}.{inside}" for inside in _weight_sets(value))


def is_weight(value: Any) -> bool:
    """Not a counter or a score, which training code keeps beside the weights."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 0


def _joined(*keys: str) -> str:
    return ".".join(key.strip(".") for key in keys if key)


def option(file: str, key: str) -> str:
    return "--weights " + shlex.quote(f"{file}:{key}")


def _some(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:6]))


def _read_checkpoint(path: str) -> Any:
    if not Path(path).is_file():
        raise InvalidInput(f"There is no weights file {path}. Check the path after --weights.")
    try:
        with open(path, "rb") as file:
            safetensors = file.read(9)[8:] == b"{"  # A JSON header, after its length.
        if safetensors:
            return load_file(path)
        with warnings.catch_warnings(action="ignore"), safe_globals(_plain_values()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        kind = re.search(r"GLOBAL ([\w.]+)", str(error))
        holds = f" (it holds a {kind[1]})" if kind else ""
        raise InvalidInput(
            f"{path} is not a plain state dict{holds}, and "
            "unpickling anything else can run code. Where you trust it, load it yourself and write "
            "torch.save(model.state_dict(), path)."
        ) from None
    except Exception as error:
        if "TorchScript" in str(error):
            raise InvalidInput(
                f"{path} is a TorchScript model, and not a checkpoint. Name it as MODEL, with no "
                "--weights."
            ) from None
        raise InvalidInput(
            f"Cannot read weights from {path}: it is damaged, or neither a PyTorch nor a "
            "safetensors file. Save it again with torch.save(model.state_dict(), path)."
        ) from error


def _plain_values() -> list[Any]:
    """What training scripts save beside the weights: their arguments, and NumPy's numbers."""
    builders = np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]
    return [
        argparse.Namespace,
        # Paths have other classes on Windows, and another module in Python 3.13.
        *(
            (kind, f"{module}.{name}")
            for kind in (PurePosixPath, PureWindowsPath)
            for name in (kind.__name__, kind.__name__.removeprefix("Pure"))
            for module in ("pathlib", "pathlib._local")
        ),
        (OrderedDict, "lightning.fabric.utilities.data.AttributeDict"),
        (OrderedDict, "lightning_fabric.utilities.data.AttributeDict"),
        (OrderedDict, "pytorch_lightning.utilities.parsing.AttributeDict"),
        type(torch.__version__),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhilqefd"},
        *(
            (builder, f"numpy.{core}.multiarray.{cast(Any, builder).__name__}")
            for builder in builders
            for core in ("core", "_core")
        ),
    ]
