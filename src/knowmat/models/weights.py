"""A model's weights: loading them, fingerprinting them, and drawing them afresh."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput, warn
from knowmat.core.hashing import hash_tensor
from knowmat.models.checkpoints import TRAINING_ONLY, State, is_weight, option, read_state
from knowmat.models.preprocessing import Preprocessing

# DataParallel, torch.compile and Lightning each put a prefix on the keys.
_PREFIXES = re.compile(r"^((module|_orig_mod|model|net)\.)+")


def load_weights(module: nn.Module, weights: str) -> str:
    """Load a checkpoint that covers the whole module, or raise `InvalidInput`.

    Returns:
        Which of the file's weights were taken, if it holds others and the user did not choose.
    """
    own, saved = module.state_dict(keep_vars=True), read_state(weights)
    state, prefix, left = _models_part(saved, own)
    unprefixed = {_PREFIXES.sub("", key): key for key in own}
    if len(unprefixed) == len(own) and not state.keys() <= own.keys():
        state = {unprefixed.get(_PREFIXES.sub("", key), key): value for key, value in state.items()}
    _check_fit(state, own, saved, prefix)
    module.load_state_dict(state, strict=False)
    if saved.is_chosen or not (left or saved.others):
        return ""
    taken = f"under {prefix or saved.key!r}" if prefix or saved.key else "at the top"
    if left:
        unused = f"{len(left):,} others are not, such as {left[0]}"
        other = saved.option(left[0].partition(".")[0])
    else:
        unused = f"those under {', '.join(map(repr, saved.others[:6]))} are not"
        other = option(saved.file, saved.others[0])
    warn(
        f"The weights {taken} in {saved.file} are loaded, and {unused}. Choose by key, as in "
        f"{other}. If the model needs both, build all that was saved."
    )
    return f"Some weights are unused: only those {taken} are loaded."


def _check_fit(state: Mapping[str, Any], own: Mapping[str, Any], saved: State, prefix: str) -> None:
    # A tied weight is saved under one of its names only.
    filled = {id(own[key]) for key in state if key in own}
    extra = [key for key in state if key not in own]
    problems = {
        "missing from the file": [
            key for key in own if id(own[key]) not in filled and "num_batches_tracked" not in key
        ],
        "not in the model": extra,
        "of another shape": [
            f"{key} is {tuple(value.shape)} in the file and {tuple(own[key].shape)} in the model"
            for key, value in state.items()
            if key in own and _shape(own[key]) not in (None, _shape(value))
        ],
    }
    found = [f"{len(keys)} {what} ({keys[0]})" for what, keys in problems.items() if keys]
    if not found:
        return
    fix = "Build the same architecture that was saved"
    if extra and len(found) == 1:
        names = dict.fromkeys(prefix + _unknown_part(key, own) for key in extra)
        fix += f", or if only training needs those, leave them out: {saved.option(dropped=names)}"
    raise InvalidInput(
        f"The weights in {saved.file} do not fit the model: {'; '.join(found)}. {fix}."
    )


def _unknown_part(key: str, own: Mapping[str, Any]) -> str:
    """The shortest start of a weight's name that none of the model's has."""
    parts = key.split(".")
    starts = (".".join(parts[:count]) for count in range(1, len(parts)))
    return next((s for s in starts if not any(name.startswith(f"{s}.") for name in own)), key)


def _models_part(saved: State, own: Mapping[str, Any]) -> tuple[dict[str, Any], str, list[str]]:
    """The model's entries, the prefix that a training wrapper gave them, and the other weights."""
    wanted = {_PREFIXES.sub("", key) for key in own if "num_batches_tracked" not in key}
    tops = {key.partition(".")[0] for key in (*own, *wanted)}
    state = {
        key: value
        for key, value in saved.entries.items()
        if key.partition(".")[0] in tops or not TRAINING_ONLY.match(key)
    }
    bare = {_PREFIXES.sub("", key) for key in state if "num_batches_tracked" not in key}
    is_single = len({_PREFIXES.sub("", key) for key in state}) == len(state)
    if not wanted or state.keys() <= own.keys() or (is_single and bare <= wanted):
        return state, "", []
    one = min(wanted)
    prefixes = [key.removesuffix(one) for key in state if key.endswith(f".{one}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + key in state for key in wanted)]
    if wanted <= state.keys():  # The model's own names, perhaps beside a copy under a prefix.
        copies = [key for key in state if key.startswith(tuple(prefixes)) and key not in own]
        return {key: value for key, value in state.items() if key not in copies}, "", copies
    usual = [prefix for prefix in prefixes if _PREFIXES.fullmatch(prefix)]
    if len(usual or prefixes) > 1:
        raise InvalidInput(
            f"{saved.file} holds several such models, under {', '.join(map(repr, prefixes[:6]))}. "
            f"Choose one, as in {saved.option(prefixes[0])}."
        )
    if not prefixes:
        return state, "", []
    prefix = (usual or prefixes)[0]
    left = [key for key, value in state.items() if not key.startswith(prefix) and is_weight(value)]
    inside = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
    return inside, prefix, left


def tuned_classes(weights: str | None, head: object, usual: int) -> int | None:
    """The number of classes in a checkpoint's layer `head`, where it is not the usual one."""
    if weights is not None and isinstance(head, str):
        for key, value in read_state(weights).entries.items():
            if f".{key}".endswith(f".{head}.weight") and len(value) != usual:
                return len(value)
    return None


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


def _shape(value: Any) -> torch.Size | None:
    """None for what has no shape yet (a lazy layer's weight) or at all (extra state)."""
    return value.shape if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None
