"""Which positions of a padded input are real, so that negative positions count only those."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput
from knowmat.core.given import Given, Key
from knowmat.core.outputs import Model, Position, at_position

# Some names of masks say what is marked, in PyTorch and in transformers. Others go both ways.
_MARKS_PADDING = re.compile(r".*key_padding_mask")
_MARKS_REAL = re.compile(r"(decoder_)?attention_mask")
_MARKS_EITHER = re.compile(
    r"(.*_)?(attention|attn|pad|padding|src|tgt|seq|input|token)_mask|masks?"
)
_OF_THE_DECODER = ("decoder_", "dec_", "tgt", "trg")
_IGNORED_LABEL = -100


@dataclass(frozen=True, eq=False)
class Padding:
    """What a mask among the inputs says.

    Attributes:
        real: (samples, positions). None if it cannot be told which side is the padding.
    """

    name: str
    real: Tensor | None

    def along(self, shape: torch.Size, axis: int, place: int) -> list[int]:
        """For each sample, the index that `place` stands for on this axis of the output."""
        if self.real is None:
            raise InvalidInput(
                f"Position {place} counts back from the last real one, and it is not clear which "
                f"side of {self.name!r} is padding. Count from the start, or pass the mask as "
                "attention_mask, with 1 at the real positions."
            )
        length = self.real.shape[1]
        if shape[axis] != length:
            # Either this axis is not the positions, or they end as the input does.
            if length in shape[1:] or self.real[:, place:].all():
                return [place]
            raise InvalidInput(
                f"Position {place} counts back from the last real one, but {self.name!r} has "
                f"{length} positions and the output has {shape[axis]}. Count from the start, or "
                "pass the sample without its padding."
            )
        if (fewest := int(self.real.sum(1).min())) < -place:
            raise InvalidInput(
                f"There is no position {place}: {self.name!r} leaves {fewest} that are not padding."
            )
        return [int(row.nonzero()[place]) for row in self.real]

    def index(self, shape: torch.Size, index: tuple[Any, ...]) -> tuple[Any, ...]:
        """An index into the last axes of one sample's output, with negative positions resolved."""
        return tuple(
            self.along(shape, axis, place)[0]
            if isinstance(place, int) and place < 0 and -axis <= len(shape)
            else place
            for axis, place in enumerate(index, -len(index))
        )


def padding_of(model: Model, given: Given) -> Padding | None:
    """That of the sequence which the output follows: the decoder's, if there is one."""
    tensors, config = _named(model, given), getattr(model, "config", None)
    if any(name.startswith(_OF_THE_DECODER) for name in tensors.values()):
        tensors = {key: name for key, name in tensors.items() if name.startswith(_OF_THE_DECODER)}
    elif "labels" in tensors and getattr(config, "is_encoder_decoder", False):
        return Padding("labels", given.leaves["labels"] != _IGNORED_LABEL)
    # A square mask of who may attend to whom is no batch of masks.
    counts = 1, len(given.leaves[next(iter(tensors))]) if tensors else 1
    masks = {k: n for k, n in tensors.items() if len(torch.atleast_2d(given.leaves[k])) in counts}
    for key, name in masks.items():
        if _MARKS_REAL.fullmatch(name) or _MARKS_PADDING.fullmatch(name):
            mask = given.leaves[key]
            if (real := _marked(mask if _MARKS_REAL.fullmatch(name) else mask == 0)) is not None:
                # With a cache, the mask also covers the tokens before these.
                ids = [given.leaves[k] for k, n in tensors.items() if n.endswith("input_ids")]
                real = real[:, -ids[0].shape[-1] :] if ids else real
                return None if real.all() else Padding(name, real)
    for key, name in masks.items():
        is_mask = bool(_MARKS_EITHER.fullmatch(name))
        if is_mask or (isinstance(key, int) and "mask" not in name and key not in given.tensors):
            others = [given.tensors[k] for k in tensors if k != key and k in given.tensors]
            if found := _by_its_sides(name, given.leaves[key], others, is_mask):
                return found
    return None


def real_positions(logits: Tensor, at: Position | None, padding: Padding | None) -> list[Any]:
    """What `at` stands for in each of the mask's samples, or in all of them."""
    (place, *more), axis = (at, -1) if isinstance(at, tuple) else ((at,), -2)
    if padding is None or more or place is None or place >= 0 or logits.ndim < 2:
        return [at]
    places = padding.along(logits.shape, axis, place)
    if len(places) not in (1, len(logits)):
        raise InvalidInput(
            f"{padding.name!r} has {len(places)} samples, and the output of shape "
            f"{tuple(logits.shape)} does not start with them. Use knowmat.matrices for a batch."
        )
    return [(n,) if isinstance(at, tuple) else n for n in places]


def at_positions(logits: Tensor, places: list[Any]) -> Tensor:
    """The outputs at what `real_positions` gives."""
    if len(places) == 1:
        return at_position(logits, places[0])
    return torch.stack([at_position(*pair) for pair in zip(logits, places, strict=True)])


def _named(model: Model, given: Given) -> dict[Key, str]:
    """The tensors among the inputs, each with its keyword or the name of its parameter."""
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        names = [n for n, p in signature.parameters.items() if p.kind < p.VAR_POSITIONAL]
    except (TypeError, ValueError):
        names = []
    by_position: dict[Key, str] = dict(enumerate(names))
    return {
        key: by_position.get(key, str(key).rpartition(".")[2])
        for key, leaf in given.leaves.items()
        if isinstance(leaf, Tensor) and leaf.ndim and leaf.numel()
    }


def _marked(mask: Tensor) -> Tensor | None:
    """(samples, positions): the ones, or the zeros of a mask that is added to scores."""
    marked = mask == 0 if mask.is_floating_point() and mask.max() <= 0 else mask != 0
    if marked.ndim == 4:  # Up to the last key that the last query sees.
        return marked[:, 0, -1].flip(1).cumsum(1).flip(1) > 0
    return marked.reshape(-1, marked.shape[-1]) if marked.ndim < 3 else None


def _by_its_sides(name: str, mask: Tensor, inputs: list[Tensor], is_mask: bool) -> Padding | None:
    """For a mask whose name does not say what it marks. Padding repeats one token or vector."""
    rows = _marked(mask.flatten(1) if mask[0].numel() in mask.shape[1:] else mask)
    if rows is None or not (is_mask or ((mask == 0) | (mask == 1)).all()):
        return None
    steps = (rows[:, 1:] != rows[:, :-1]).sum(1)
    if steps.max() != 1:  # Padding is all on one side.
        return None
    usual = ~rows if "pad" in name else rows
    sequences = [x if mask.ndim > 1 else x[None] for x in inputs]
    sequence = next((x for x in sequences if x.shape[:2] == rows.shape), None)
    row = int(steps.argmax())
    for real in (usual, ~usual):
        rest = None if sequence is None else sequence[row, ~real[row].to(sequence.device)]
        # One position always repeats itself, so it counts only where padding is expected.
        is_expected = real[row, 0] or (is_mask and real is usual)
        if rest is not None and (len(rest) > 1 or is_expected) and (rest == rest[0]).all():
            return Padding(name, real)
    return Padding(name, usual if usual[row, 0] else None) if is_mask else None
