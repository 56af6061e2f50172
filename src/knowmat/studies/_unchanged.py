"""Refusing a study's folder whose models or attacks have been edited since it was begun."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from knowmat.attacks import BuiltIn, TorchAttack
from knowmat.core.attempts import attempt, first_success
from knowmat.core.errors import StoreError
from knowmat.core.hashing import digest, digest_tensors
from knowmat.core.pytorch import full_precision
from knowmat.core.sample import Sample
from knowmat.core.seeding import seeded
from knowmat.models import LoadedModel, Prepared
from knowmat.models.pixels import Attack, require_eval
from knowmat.runs.operations import Operations, change_since, record, scattered
from knowmat.runs.same_model import ELSEWHERE, Witness, another_model, check_same_model
from knowmat.runs.task_folder import TaskFolder
from knowmat.studies._attack_list import describe
from knowmat.studies._attack_values import Values, differences
from knowmat.studies._models import logits

Shapes = tuple[tuple[int, ...], int, bool]
"""The shape of a model's input, the number of its classes, and whether it takes float64."""

_BRANCHING = 64  # Inputs whose logits are kept, of a model that branches on their values.


def logits_now(model: LoadedModel, x: Tensor) -> Tensor:
    with full_precision(x.device):
        return logits(model.module, x)


def check_model(keeper: TaskFolder, model: LoadedModel, samples: Sequence[Sample]) -> Shapes | None:
    """Keep the model's logits and operations on one input, or compare with those that are kept."""

    def in_eval_mode(x: Tensor) -> Tensor:
        require_eval(model.module, x)
        return logits_now(model, x)

    def probe(sample: Sample) -> dict[str, Tensor]:
        x = model.prepare(sample).x
        return {"input": x, "logits": in_eval_mode(x)}

    now = first_success(probe, samples)
    if not now:  # Every task will fail, and say why.
        return None
    name = _note_name(model)
    if not (kept := keeper.noted(name)):
        keeper.note(name, now)
    else:
        x = kept["input"].to(now["input"])
        check_same_model(
            keeper.folder, model.name, "an earlier input", x, kept["logits"], in_eval_mode
        )
    if keeper.folder is not None:
        _check_operations(keeper, model, now["input"], samples)
    return tuple(now["input"].shape), now["logits"].shape[1], now["input"].dtype == torch.float64


def is_recorded(keeper: TaskFolder, model: LoadedModel) -> bool:
    """Whether the model's operations are kept. Format 1 did not keep them."""
    return bool(keeper.noted(f"operations {_note_name(model)}"))


def _note_name(model: LoadedModel) -> str:
    return digest([model.name, model.fingerprint, model.preprocessing.as_json()])


def _check_operations(
    keeper: TaskFolder, model: LoadedModel, x: Tensor, samples: Sequence[Sample]
) -> None:
    def inputs() -> Iterator[tuple[str, Tensor]]:
        for sample in islice(samples, _BRANCHING):
            if isinstance(prepared := attempt(model.prepare, sample), Prepared):
                yield digest_tensors(prepared.x), prepared.x

    name, run_model = f"operations {_note_name(model)}", partial(logits_now, model)
    if not (kept := keeper.noted(name)):
        witness = Witness.of(model, x)
        tried = () if witness.operations.is_whole else inputs()
        found = {key: attempt(run_model, x) for key, x in tried}
        keeper.note(name, (witness, {k: v for k, v in found.items() if isinstance(v, Tensor)}))
        return
    change = Witness.from_plain(kept[0]).change(model)
    if change and change.is_in_the_code:
        raise another_model(keeper.folder, model.name, change.text)
    for key, other in inputs() if kept[1] else ():
        if key in kept[1]:
            old = kept[1][key]
            check_same_model(keeper.folder, model.name, "an earlier input", other, old, run_model)


def is_users(attack: Attack) -> bool:
    """The others are told apart by their settings alone."""
    return not isinstance(attack, BuiltIn | TorchAttack)


def attack_note(name: str, attack: Attack) -> str:
    return f"attack {digest([name, describe(attack)])}"


def check_attack(keeper: TaskFolder, name: str, attack: Attack, shapes: Shapes) -> None:
    """Keep the values that a user's attack reads and its operations, or compare with those kept.

    It meets two stand-ins for the model, on the CPU, so that its steps depend on nothing but its
    code: one that it never fools, and one that any change fools.
    """
    note, values = attack_note(name, attack), Values(attack)
    kept = keeper.noted(note)
    shapes = kept["shapes"] if kept else shapes
    trials = [partial(_attack_steps, attack, shapes, lead) for lead in (0, 4)]
    steps = [trial() for trial in trials]
    updated = [*values.updated, *values.changed_by(Values(attack))]
    if not kept:
        now = {"shapes": shapes, "steps": steps, "values": values.found, "updated": updated}
        keeper.note(note, now)
        return
    for place in differences(kept["values"], values.found):
        if not any(place[: len(part)] == part for part in (*updated, *kept["updated"])):
            old, new = (found.get(place, "not read") for found in (kept["values"], values.found))
            raise another_attack(keeper.folder, name, f"{''.join(place)}: was {old}, now {new}")
    for plain, first, trial in zip(kept["steps"], steps, trials, strict=True):
        change = change_since(Operations.of(plain), trial, first)
        if change and change.is_in_the_code:
            raise another_attack(keeper.folder, name, change.text)


def another_attack(folder: object, name: str, how: str) -> StoreError:
    return StoreError(
        f"{folder} holds the results of another attack called {name}: {how}. {ELSEWHERE}, or "
        "restore the earlier code and the values that it reads."
    )


def _attack_steps(attack: Attack, shapes: Shapes, lead: float) -> Operations:
    shape, classes, is_double = shapes
    size = torch.Size(shape).numel()
    pixels = (scattered(0, size) / 4 + 0.5).to(torch.float64 if is_double else torch.float32)
    pixels = pixels.view(shape)
    labels = torch.zeros(1, dtype=torch.int64, device="cpu")
    model = _stand_in(pixels, classes, lead)
    with seeded(0):
        return record(lambda: attack(model, pixels, labels), [pixels], grad=True)


def _stand_in(clean: Tensor, classes: int, lead: float) -> Callable[[Tensor], Tensor]:
    """A smooth classifier that prefers class 0. Any change to `clean` adds `lead` to class 1."""
    size, first = clean.numel(), torch.eye(2, classes, dtype=torch.float64, device="cpu")
    start, weights = (
        nn.Parameter(values, requires_grad=False)
        for values in (clean.flatten().double(), scattered(size, 2 * size) / size**0.5)
    )
    spread = scattered(0, classes) / 2

    def model(pixels: Tensor) -> Tensor:
        change = pixels.cpu().flatten(1).double() - start
        moved = (change != 0).any(1, keepdim=True)
        found = (change @ weights).tanh()[:, None] * spread + 2 * first[0] + lead * moved * first[1]
        return found.to(pixels)

    return model
