"""Which positions of a padded input are real, so that negative positions count only those."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput
from knowmat.core.given import Given, Key
from knowmat.core.outputs import Model, Position, at_position, model_behind

# Some names of masks say what is marked, in PyTorch and in transformers. Others go both ways.
_MARKS_PADDING = re.compile(r".*key_padding_masks?")
_MARKS_REAL = re.compile(r"(decoder_)?attention_masks?")
_MASK = re.compile(r".*masks?", re.IGNORECASE)
_OF_THE_DECODER = re.compile(r"(decoder_|dec_|tgt|trg).*")
_DECODERS_TOKENS = re.compile(r"(decoder|dec|tgt|trg)(_in|_inputs?)?(_ids|_embeds|_tokens)?")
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
    model = model_behind(model)
    named, config = _named(model, given), getattr(model, "config", None)
    if not named:
        return None
    samples = len(named[0][1])
    decoders = [(name, t) for name, t in named if _OF_THE_DECODER.fullmatch(name)]
    if any(_is_sequence(name, t, samples) for name, t in decoders):
        named = decoders
    elif "labels" in dict(named) and getattr(config, "is_encoder_decoder", False):
        return Padding("labels", dict(named)["labels"] != _IGNORED_LABEL)
    inputs = [t for name, t in named if not _MASK.fullmatch(name)]
    found = ((name, _by_position(t, samples)) for name, t in named if _MASK.fullmatch(name))
    masks = [(name, rows) for name, rows in found if rows is not None]
    for name, rows in masks:
        if _MARKS_PADDING.fullmatch(name) or _MARKS_REAL.fullmatch(name):
            is_added = rows.is_floating_point() and rows.max() <= 0
            real = rows == 0 if is_added or _MARKS_PADDING.fullmatch(name) else rows != 0
            # With a cache, the mask also covers the tokens before these.
            ids = [t for other, t in named if other.endswith("input_ids")]
            real = real[:, -ids[0].shape[-1] :] if ids else real
            return None if real.all() else Padding(name, real)
    sides = [
        Padding(name, _real_side(rows, inputs))
        for name, rows in masks
        if len(rows.unique()) == 2 and not rows.all()
    ]
    reals = [None if side.real is None else side.real.tolist() for side in sides]
    if any(real != reals[0] for real in reals):
        return Padding(sides[0].name, None)
    return sides[0] if sides else None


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


def _named(model: Model, given: Given) -> list[tuple[str, Tensor]]:
    """The tensors among the inputs, each with its keyword or the name of its parameter."""
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        names = [n for n, p in signature.parameters.items() if p.kind < p.VAR_POSITIONAL]
    except (TypeError, ValueError):
        names = []
    by_position: dict[Key, str] = dict(enumerate(names))
    return [
        (by_position.get(key, str(key).rpartition(".")[2]), leaf)
        for key, leaf in given.leaves.items()
        if isinstance(leaf, Tensor) and leaf.ndim and leaf.numel()
    ]


def _is_sequence(name: str, tensor: Tensor, samples: int) -> bool:
    """Unlike one number or vector for each sample. Only its name shows a sequence of one token."""
    is_vectors = tensor.is_floating_point() and not _MASK.fullmatch(name)
    entries = tensor.numel() // (tensor.shape[-1] if is_vectors else 1)
    return entries > samples or bool(_DECODERS_TOKENS.fullmatch(name))


def _by_position(mask: Tensor, samples: int) -> Tensor | None:
    """(samples, positions). Of queries and keys, a position is real if it may attend to itself."""
    mask = torch.atleast_2d(mask)
    if mask.ndim == 2:
        if len(mask) in (1, samples):
            return mask
        mask = mask[None]
        if mask.shape[1] != mask.shape[2]:
            return None
    mask = mask[:, 0] if mask.ndim == 4 else mask
    if mask.ndim != 3:
        return None
    mask = mask[:: len(mask) // samples or 1]  # PyTorch stacks each sample's heads.
    if mask.shape[1] == mask.shape[2]:
        return mask.diagonal(0, 1, 2)
    return mask[..., 0] if mask.shape[2] == 1 else mask[:, -1]


def _real_side(rows: Tensor, inputs: list[Tensor]) -> Tensor | None:
    """For a mask whose name does not say what it marks. None unless exactly one side fits."""
    samples, length = rows.shape
    batches = [x[None] if x.shape[0] == length != samples == 1 else x for x in inputs]
    x = next((x for x in batches if len(x) == samples and length in x.shape[1:]), None)
    if x is None:
        return None
    x = x.movedim(x.shape.index(length, 1), 1).to(rows.device)
    fitting = [real for real in (rows != 0, rows == 0) if all(map(_is_padded, x, real))]
    if len(fitting) != 1:
        return None
    # One position always repeats itself, and a mask may as well mark a single token of note.
    real = fitting[0]
    is_usual = not x.is_floating_point() and (rows[~real] <= 0).all()
    return real if is_usual or (~real).sum() > 1 or not x[~real].any() else None


def _is_padded(sample: Tensor, real: Tensor) -> bool:
    """Whether the real positions are one run, and the others repeat one token or vector."""
    run, rest = real.nonzero(), sample[~real]
    return bool(len(run) and run[-1] - run[0] == len(run) - 1 and (rest == rest[:1]).all())
