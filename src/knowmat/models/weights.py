"""A model's weights: loading them safely, fingerprinting them, and drawing them afresh."""

import argparse
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, cast

import numpy as np
import torch
import xxhash
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.serialization import safe_globals

from knowmat.core.errors import InvalidInput, warn
from knowmat.core.hashing import hash_tensor
from knowmat.models.preprocessing import Preprocessing

_HOLDERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "module", "weights")
# DataParallel, torch.compile and Lightning each put a prefix on the keys.
_PREFIXES = re.compile(r"^((module|_orig_mod|model|net)\.)+")
_TRAINING_ONLY = re.compile(r"[^.]*(criteri|loss|metric)", re.IGNORECASE)


def load_weights(module: nn.Module, path: str) -> None:
    """Load a checkpoint that covers the whole module, or raise `InvalidInput`."""
    own = module.state_dict(keep_vars=True)
    state = _models_part(read_state(path), own, path)
    unprefixed = {_PREFIXES.sub("", key): key for key in own}
    if len(unprefixed) == len(own) and not state.keys() <= own.keys():
        state = {unprefixed.get(_PREFIXES.sub("", key), key): value for key, value in state.items()}
    # A tied weight is saved under one of its names only.
    filled = {id(own[key]) for key in state if key in own}
    problems = {
        "missing from the file": [
            key for key in own if id(own[key]) not in filled and "num_batches_tracked" not in key
        ],
        "not in the model": [key for key in state if key not in own],
        "of another shape": [
            f"{key} is {tuple(value.shape)} in the file and {tuple(own[key].shape)} in the model"
            for key, value in state.items()
            if key in own and _shape(own[key]) not in (None, _shape(value))
        ],
    }
    if found := [f"{len(keys)} {what} ({keys[0]})" for what, keys in problems.items() if keys]:
        raise InvalidInput(
            f"The weights in {path} do not fit the model: {'; '.join(found)}. Build the same "
            "architecture that was saved."
        )
    module.load_state_dict(state, strict=False)


def _models_part(state: dict[str, Any], own: Mapping[str, Any], path: str) -> dict[str, Any]:
    """The model's entries, where a training wrapper saved them under a name, beside others."""
    wanted = {_PREFIXES.sub("", key) for key in own if "num_batches_tracked" not in key}
    tops = {key.partition(".")[0] for key in (*own, *wanted)}
    state = {
        key: value
        for key, value in state.items()
        if key.partition(".")[0] in tops or not _TRAINING_ONLY.match(key)
    }
    if not wanted or all(key in own or _PREFIXES.sub("", key) in wanted for key in state):
        return state
    one = min(wanted)
    prefixes = [key.removesuffix(one) for key in state if key.endswith(f".{one}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + key in state for key in wanted)]
    usual = [prefix for prefix in prefixes if _PREFIXES.fullmatch(prefix)]
    if len(usual or prefixes) > 1:
        raise InvalidInput(
            f"{path} holds several such models, under {', '.join(map(repr, prefixes[:6]))}. Load "
            "it yourself, and save the state dict of the one to use."
        )
    if not prefixes:
        return state
    prefix = (usual or prefixes)[0]
    if others := [key for key in state if not key.startswith(prefix)]:
        warn(
            f"The weights under {prefix!r} in {path} are loaded, and {len(others):,} others are "
            f"not, such as {others[0]}. If the model needs those, build all that was saved."
        )
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def tuned_classes(path: str | None, head: object, usual: int) -> int | None:
    """The number of classes in a checkpoint's layer `head`, where it is not the usual one."""
    if path is not None and isinstance(head, str):
        for key, value in read_state(path).items():
            if f".{key}".endswith(f".{head}.weight") and len(value) != usual:
                return len(value)
    return None


def read_state(path: str) -> dict[str, Any]:
    """The state dict in a safetensors or PyTorch file. No code in the file is ever run."""
    state = _read_checkpoint(path)
    while isinstance(state, Mapping):
        holders = [key for key in _HOLDERS if isinstance(state.get(key), Mapping)]
        if not holders and _has_tensors(state):
            return {str(key): value for key, value in state.items()}
        others = [key for key, value in state.items() if _has_tensors(value)]
        if not holders and len(others) > 1:
            raise InvalidInput(
                f"{path} holds several state dicts, under {', '.join(map(repr, others[:6]))}. Save "
                "the one to use with torch.save(checkpoint[key], path)."
            )
        state = state[(holders or others)[0]] if holders or others else None
    raise InvalidInput(
        f"{path} holds no state dict, at the top or under a key such as 'state_dict' or 'model'. "
        "Save one with torch.save(model.state_dict(), path)."
    )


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


def fingerprint(module: nn.Module, code: str = "") -> str:
    """A hash of `code`, the kinds of layer, and every parameter and buffer."""
    hasher = xxhash.xxh3_64(code.encode())
    hasher.update(" ".join(type(layer).__name__ for layer in module.modules()).encode())
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not name.endswith("num_batches_tracked") and _shape(tensor) is not None:
            hash_tensor(hasher, tensor.to_dense())
    return hasher.hexdigest()


@torch.no_grad()
def redraw(module: nn.Module, preprocessing: Preprocessing) -> None:
    """Forget all training, using the global generator.

    A library's own initialisation will not do for a control: it zeroes whole branches and heads.
    """
    for name, parameter in module.named_parameters():
        if "bias" in name.rpartition(".")[2]:
            parameter.zero_()
        elif parameter.squeeze().ndim > 1 or (parameter.ndim > 1 and name.endswith("weight")):
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter.fill_(1)
    for name, buffer in module.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.fill_(1 if name.endswith("var") else 0)
    _calibrate_batch_norms(module, preprocessing)


def _calibrate_batch_norms(module: nn.Module, preprocessing: Preprocessing) -> None:
    """Set their statistics from noise, or a deep network's outputs would vanish or overflow."""
    norms = [m for m in module.modules() if isinstance(m, nn.BatchNorm2d)]
    if not norms or preprocessing.size is None:
        return
    # The noise has detail at every scale, as photographs do.
    shape = 4, preprocessing.channels or 3
    noise = sum(
        nn.functional.interpolate(torch.rand(*shape, side, side), preprocessing.size)
        for side in (1, 4, 16, 64)
    )
    pixels = (torch.as_tensor(noise) / 2 - 0.5).clamp(0, 1)
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.training, norm.momentum = True, 1.0
    module(preprocessing.normalise(pixels).to(next(module.parameters())))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.training, norm.momentum = False, momentum
        if norm.running_var is not None:
            norm.running_var.clamp_(min=0.2 * float(norm.running_var.mean()))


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


def _has_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(item, Tensor) for item in value.values())


def _shape(value: Any) -> torch.Size | None:
    """None for what has no shape yet (a lazy layer's weight) or at all (extra state)."""
    return value.shape if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None
