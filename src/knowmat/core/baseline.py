"""What an input is measured from: a baseline in any of the forms that users give, as tensors."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.core.arguments import check_entries
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Given, Key, leaves_by_key, main_parts

Baseline = Any
"""A number, "blur", a tensor or array like the input, a batch of those, or a tuple or mapping."""

_BLURRED_CELLS = 7  # Along an image's shorter side.
_CHANNELS = (1, 3, 4)


def rule_with(rule: str, baseline: Baseline) -> str:
    """The rule to freeze by. A baseline makes the default one the secant rule."""
    if baseline is None and rule == "secant":
        raise InvalidInput(
            "The secant rule measures from a baseline. Pass baseline=, or --baseline."
        )
    if baseline is not None and rule not in ("chord", "secant"):
        raise InvalidInput(
            f"rule={rule!r} has no meaning with a baseline, from which the slopes are secants. "
            "Leave out one of the two."
        )
    return rule if baseline is None else "secant"


def is_image(x: Tensor) -> bool:
    """Whether it is laid out as a batch of pictures, with its channels first or last."""
    if x.ndim != 4 or not x.is_floating_point():
        return False
    return _has_channels_last(x) or (x.shape[1] in _CHANNELS and min(x.shape[2:]) > 1)


def blurred(x: Tensor) -> Tensor:
    """The means of a coarse grid of square cells, enlarged bilinearly."""
    if x.ndim < 4 or not x.is_floating_point():
        raise InvalidInput(
            f'baseline="blur" is for images, as (1, channels, height, width), and the input has '
            f"shape {tuple(x.shape)}. Pass a number, a second input or a batch of them."
        )
    if _has_channels_last(x):
        return blurred(x.movedim(-1, 1)[None])[0].movedim(1, -1).contiguous()
    sides = x.shape[-2:]
    side = max(2, min(sides) / _BLURRED_CELLS)
    planes = x.detach().reshape(-1, 1, *sides)
    planes = planes if x.dtype == torch.float64 else planes.float()
    down, across = (max(1, round(length / side)) for length in sides)
    grid = F.adaptive_avg_pool2d(planes, (down, across))
    return F.interpolate(grid, sides, mode="bilinear").view(x.shape).to(x.dtype)


def stacked(baseline: Baseline, x: Tensor, name: str = "The baseline") -> Tensor:
    """(baselines, *x.shape), in x's dtype and on its device. It is a copy."""
    if isinstance(baseline, str):
        if baseline != "blur":
            raise InvalidInput(
                f'{name} is a number, "blur", a tensor like the input or a batch of them; not '
                f"{baseline[:40]!r}. Tokenise a text, and read a file, as you do the input."
            )
        return blurred(x)[None]
    given = _as_tensor(baseline, x, name)
    given = given if given.ndim else given.expand(x.shape)
    sample = x.shape[1:] if x.ndim > 1 and len(x) == 1 else x.shape
    if not given.numel() or not {given.shape, given.shape[1:]} & {x.shape, sample}:
        raise InvalidInput(
            f"{name} has shape {tuple(given.shape)}, and the input {tuple(x.shape)}. Give it that "
            f"shape, or ({', '.join(['N', *map(str, sample)])}) for a background of N inputs. "
            "Texts must have equally many tokens."
        )
    check_entries(given, name)
    return given.reshape(-1, *x.shape).clone()


def in_words(baseline: Baseline, count: int) -> str:
    """What follows "measured from"."""
    if count > 1:
        return f"a background of {count:,} inputs"
    if isinstance(baseline, str):
        return "a blurred copy"
    return f"{float(baseline):g}" if is_number(baseline) else "a given input"


@contextmanager
def at_member(number: int, count: int) -> Iterator[None]:
    """An error in this block says which of a background's inputs it is about."""
    try:
        yield
    except InvalidInput as error:
        if count > 1 and "baseline" in str(error):
            error.args = (f"{error} This is input {number} of the background, counted from 0.",)
        raise


def is_number(baseline: Baseline) -> bool:
    return isinstance(baseline, numbers.Real) or getattr(baseline, "ndim", None) == 0


def as_kept(stack: Tensor, x: Tensor) -> Tensor:
    """As `KnowledgeMatrix.baseline` has it: in the input's shape, or as a batch of such inputs."""
    if len(stack) == 1:
        return stack.view(x.shape)
    return stack.view(len(stack), *(x.shape[1:] if x.ndim > 1 and len(x) == 1 else x.shape))


@dataclass(frozen=True, eq=False)
class GivenBaselines:
    """The baselines of a model's several inputs.

    Attributes:
        stacks: (baselines, *shape) for each input that changes. The others stay as they are.
    """

    given: Given
    stacks: dict[Key, Tensor]

    @staticmethod
    def of(baseline: Baseline, given: Given) -> "GivenBaselines":
        stacks = {}
        for key, own in _by_key(baseline, given).items():
            x, name = given.leaves[key], f"The baseline of the input {key!r}"
            if key in given.tensors:
                stacks[key] = stacked(own, x, name if len(given.leaves) > 1 else "The baseline")
            elif key not in given.held:
                check_unchanged(key, stacked(own, x, name) if isinstance(x, Tensor) else own, x)
        if not stacks:
            raise InvalidInput("The baseline changes no input that has columns. Name one in it.")
        if len(counts := {len(stack) for stack in stacks.values()} - {1}) > 1:
            raise InvalidInput(
                f"The baseline's tensors hold {' and '.join(map(str, sorted(counts)))} samples. "
                "Give each equally many, or one."
            )
        return GivenBaselines(given, stacks)

    def __len__(self) -> int:
        return max(map(len, self.stacks.values()))

    def __getitem__(self, number: int) -> Given:
        return self.given.with_tensors({k: s[number % len(s)] for k, s in self.stacks.items()})

    def joined(self, like: Tensor) -> Tensor:
        """(baselines, *the shape of the joined input `like`). Integers keep their values."""
        stacks = (self.stacks.get(key, x[None]) for key, x in self.given.tensors.items())
        flat = [stack.reshape(len(stack), -1).to(like).expand(len(self), -1) for stack in stacks]
        return torch.cat(flat, 1).view(len(self), *like.shape)


def check_unchanged(key: Key, baseline: Any, x: Any) -> None:
    differs = baseline is not x and baseline != x
    if differs if isinstance(differs, bool) else differs.any():
        raise InvalidInput(
            f"The baseline changes the input {key!r}, which has no columns to carry that change: "
            "it is a mask, or another constant. Give the baseline the input's own."
        )


def _by_key(baseline: Baseline, given: Given) -> dict[Key, Baseline]:
    """A tuple or mapping says it for each input. Anything else is for those that it fits."""
    if isinstance(baseline, tuple | Mapping):
        found = {k: leaf for k, leaf in leaves_by_key(baseline)[0].items() if leaf is not None}
        if unknown := [key for key in found if key not in given.leaves]:
            raise InvalidInput(
                f"The baseline has an entry {unknown[0]!r}, which is not among the inputs. They "
                f"are {', '.join(map(repr, given.leaves))}."
            )
        return found
    # What a decoder has written so far is part of the question.
    keys = [part.key for part in main_parts(given.parts())]
    keys = [key for key in keys if key != "decoder_input_ids"] or keys
    if isinstance(baseline, str):
        keys = [key for key in keys if given.tensors[key].ndim >= 4] or keys[:1]
    elif len(keys) > 1 and not is_number(baseline):
        raise InvalidInput(
            f"The model has several inputs with columns, {', '.join(map(repr, keys))}. Give the "
            "baseline as a tuple or mapping too, or name the others in hold=."
        )
    return dict.fromkeys(keys, baseline)


def _as_tensor(baseline: Baseline, x: Tensor, name: str) -> Tensor:
    if isinstance(baseline, tuple) and len(baseline) == 1:
        (baseline,) = baseline
    try:
        given = baseline if isinstance(baseline, Tensor) else torch.tensor(np.array(baseline))
        given = given.detach().as_subclass(Tensor).to_dense()
    except (TypeError, ValueError, RuntimeError):
        given = None
    if given is None or given.is_complex() or isinstance(baseline, bool | tuple):
        raise InvalidInput(
            f"{name} is a {type(baseline).__name__}, which is not like the input. Pass a number, "
            '"blur", a tensor of real numbers or a batch of them.'
        )
    if x.is_floating_point() and given.dtype == torch.uint8:
        raise InvalidInput(f"{name} holds bytes. Scale and normalise it as you do the input.")
    own = given.to(x.device, x.dtype)
    if not x.is_floating_point() and (own != given.to(x.device)).any():
        raise InvalidInput(f"{name} must hold whole numbers, as the input does: ids or categories.")
    return own


def _has_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[3] in _CHANNELS and min(x.shape[1:3]) > max(_CHANNELS)
