"""The attacks that a study was asked for, under the names that its report shows."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat import attacks
from knowmat.attacks import BuiltIn, TorchAttack, named
from knowmat.core.errors import InvalidInput
from knowmat.core.hashing import digest, digest_tensors
from knowmat.models import LoadedModel
from knowmat.models.pixels import Attack
from knowmat.store.tensor_file import VERSION
from knowmat.studies._attack_values import Values

Attacks = str | Attack | Sequence[str | Attack] | Mapping[str, str | Attack]
Budgets = Mapping[str, Mapping[str, Any]]


def choose_attacks(given: Attacks, budgets: Budgets) -> dict[str, Attack]:
    """Name -> attack. One given as text starts from its settings in `budgets`."""
    if isinstance(given, Mapping):
        entries = [(str(name), attack) for name, attack in given.items()]
    else:
        listed: Any = [given] if isinstance(given, str) or callable(given) else list(given)
        plain = [_name(attack) for attack in listed]
        entries = [
            (attack if isinstance(attack, str) and plain.count(name) > 1 else name, attack)
            for name, attack in zip(plain, listed, strict=True)
        ]
    chosen: dict[str, Attack] = {}
    for name, attack in entries:
        if name in chosen:
            raise InvalidInput(
                f"Two attacks would both be named {name!r}. Drop one, or name them in a dict."
            )
        if isinstance(attack, str):
            attack = named(attack, **budgets.get(_name(attack), {}))
        if isinstance(attack, type) or not callable(attack):
            raise InvalidInput(f"An attack is a name or a callable, such as PGD(), not {attack!r}.")
        chosen[name] = attack
    if not chosen:
        raise InvalidInput("Choose at least one attack, such as 'pgd'.")
    return chosen


def attack_model(
    attack: Attack, model: LoadedModel, x: Tensor, labels: Any = None, **options: Any
) -> attacks.Result:
    """`attacks.run` with the model's own normalisation."""
    mean, std = model.preprocessing.mean, model.preprocessing.std
    return attacks.run(attack, model.module, x, labels, mean=mean, std=std, **options)


def describe(attack: Attack, version: int = VERSION) -> str:
    """Text that changes with the attack's settings, and with the source of a user's own.

    In a folder of format 1 it also changes with the counters and logs that the attack holds.
    """
    if isinstance(attack, BuiltIn | TorchAttack):
        return repr(attack)
    if isinstance(attack, partial):
        given = _stable_json([*attack.args, *attack.keywords.items()])
        return f"{describe(attack.func, version)} with {given}"
    owner: Any = attack if inspect.isroutine(attack) else type(attack)
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(owner)
    places = Values(attack).updated if version > 1 else ()
    updated = {step.lstrip(".") for place in places for step in place}
    cells = getattr(attack, "__closure__", None) or ()
    named = zip(owner.__code__.co_freevars, cells, strict=True) if cells else ()
    held = [cell.cell_contents for name, cell in named if name not in updated]
    held += [getattr(attack, name, None) for name in ("__defaults__", "__kwdefaults__")]
    held += [item for item in getattr(attack, "__dict__", {}).items() if item[0] not in updated]
    return f"{owner.__qualname__} {digest([source, _stable_json(held)])[:12]}"


def _stable_json(value: Any) -> Any:
    """What a callable holds, as JSON that is the same in every process: no addresses."""
    if isinstance(value, list | tuple):
        return [_stable_json(item) for item in value]
    if isinstance(value, dict):
        return _stable_json(list(value.items()))
    if isinstance(value, Tensor | np.ndarray):  # Their reprs leave out most of the values.
        copy = value.copy() if isinstance(value, np.ndarray) else value
        return digest_tensors(torch.as_tensor(copy))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _name(attack: Any) -> str:
    if isinstance(attack, str):
        return attack.partition(":")[0].strip().lower()
    if isinstance(attack, TorchAttack):
        return attack.name.lower()
    function = getattr(attack, "func", attack)
    return getattr(function, "__name__", type(function).__name__.lower())
