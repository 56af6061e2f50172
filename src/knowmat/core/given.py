"""Inputs as models take them: one tensor, a tuple of arguments, or a mapping of keywords."""

import copy
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from knowmat.core.arguments import check_entries
from knowmat.core.errors import InvalidInput
from knowmat.core.pytorch import flatten_with_paths

Key = int | str
Inputs = Tensor | tuple[Any, ...] | Mapping[str, Any]

_ALWAYS_BATCHED = ("input_ids", "input_values", "input_features")
# These say more about each of the tokens in `input_ids`.
_BESIDE_TOKENS = ("token_type_ids", "position_ids")


@dataclass(frozen=True)
class Part:
    """One input that has columns.

    Attributes:
        key: its position or keyword; with dots, as in "0.boxes", if it is nested.
        first: its first column.
        ids: its entries, if they are looked up in an embedding.
        labels: the tokens, or the names of its entries, where they are known.
        rate: for a sound, how many entries along its last axis make a second.
        length: how many of those are the sound, where the rest is padding.
        time_axis: for a spectrogram, the axis that `rate` and `length` count along.
    """

    key: Key
    shape: tuple[int, ...]
    first: int = 0
    ids: tuple[int, ...] | None = None
    labels: tuple[str, ...] | None = None
    rate: float | None = None
    length: int | None = None
    time_axis: int | None = None

    @property
    def columns(self) -> slice:
        return slice(self.first, self.first + math.prod(self.shape))

    def is_beside(self, other: "Part") -> bool:
        """Whether this only adds to each of the other's tokens, as its type or position does."""
        return self.key in _BESIDE_TOKENS and other.key == "input_ids" and self.shape == other.shape


def main_parts(parts: Sequence[Part]) -> list[Part]:
    """The inputs that get a heat map of their own."""
    return [part for part in parts if not any(part.is_beside(other) for other in parts)]


def integer_columns(parts: Sequence[Part], x: Tensor) -> Tensor:
    """Which entries of the joined input `x` stand for integers."""
    marked = torch.zeros(x.numel(), dtype=torch.bool, device=x.device)
    for part in parts:
        if part.ids is not None:
            marked[part.columns] = True
    return marked.view(x.shape)


class Given:
    """A model's arguments, flattened. It holds its own copy of each tensor.

    Attributes:
        leaves: all of them, by key.
        tensors: the tensors that may become columns, by key.
        constants: the other tensors.
        held: the keys that `hold` names.
    """

    def __init__(self, inputs: Inputs, hold: Iterable[Key] | Key = ()) -> None:
        self._is_keywords = isinstance(inputs, Mapping)
        self._tokens = _tokens_of(inputs)
        found, self._layout = leaves_by_key(inputs)
        self.leaves = {
            key: leaf.detach().as_subclass(Tensor).clone() if isinstance(leaf, Tensor) else leaf
            for key, leaf in found.items()
        }
        held = self.held = self._held([hold] if isinstance(hold, int | str) else list(hold))
        tensors = {key: leaf for key, leaf in self.leaves.items() if isinstance(leaf, Tensor)}
        self.tensors = {k: t for k, t in tensors.items() if k not in held and _may_vary(k, t)}
        self.constants = [t for key, t in tensors.items() if key not in self.tensors]
        self._check()

    @property
    def structure(self) -> str:
        """How the leaves are nested."""
        return repr(self._layout)

    def keep_constant(self, key: Key) -> None:
        self.constants.append(self.tensors.pop(key))

    def with_tensors(self, changed: Mapping[Key, Tensor]) -> "Given":
        """Another, with these numbers in place of those in `tensors`, and with the same strides."""
        other = copy.copy(self)
        other.tensors = {
            key: torch.empty_like(t).copy_(changed.get(key, t)) for key, t in self.tensors.items()
        }
        other.leaves, other.constants = self.leaves | other.tensors, list(self.constants)
        return other

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        for key, tensor in self.tensors.items():
            ids = None if tensor.is_floating_point() else tuple(tensor.flatten().tolist())
            fits = key == "input_ids" and len(self._tokens) == tensor.numel()
            first = parts[-1].columns.stop if parts else 0
            parts.append(Part(key, tuple(tensor.shape), first, ids, self._tokens if fits else None))
        return parts

    def joined(self, dtype: torch.dtype) -> Tensor:
        """x: (1, d), or in its own shape if one input has columns. Each integer counts as 1."""
        numbers = [
            t if t.is_floating_point() else torch.ones_like(t) for t in self.tensors.values()
        ]
        if len(numbers) == 1:
            return numbers[0].to(dtype)
        return torch.cat([t.flatten().to(numbers[0].device, dtype) for t in numbers])[None]

    def arguments(self, changed: Mapping[Key, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Positional and keyword arguments, with these tensors in place of the given ones."""
        tree = self._layout.unflatten([changed.get(k, leaf) for k, leaf in self.leaves.items()])
        return ((), tree) if self._is_keywords else (tuple(tree), {})

    def _held(self, hold: list[Key]) -> set[Key]:
        held: set[Key] = set()
        for name in hold:
            named = {key for key in self.leaves if f"{key}.".startswith(f"{name}.")}
            if not named:
                raise InvalidInput(
                    f"hold names {name!r}, which is not among the inputs. They are "
                    f"{', '.join(map(repr, self.leaves))}."
                )
            held |= named
        return held

    def _check(self) -> None:
        if not self.tensors:
            raise InvalidInput(
                "No input can be a column: each is held, is a mask, or is not a tensor. Pass "
                'tensors, as a tokenizer does with return_tensors="pt".'
            )
        for key, tensor in self.tensors.items():
            check_entries(tensor, f"The input {key!r}")
            if key in _ALWAYS_BATCHED and tensor.ndim > 1 and len(tensor) > 1:
                raise InvalidInput(
                    f"{key} has shape {tuple(tensor.shape)}: a batch of {len(tensor)}, where one "
                    "sample is needed. Use knowmat.matrices for a batch."
                )


def form_of(leaf: Any) -> Hashable | None:
    """A plain setting itself, and all of a tensor but its numbers. None for anything else."""
    if isinstance(leaf, Tensor):
        is_dense = leaf.layout == torch.strided and not leaf.is_nested
        return (leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if is_dense else None
    is_plain = isinstance(leaf, None | int | float | str | torch.dtype | torch.device)
    return repr(leaf) if is_plain else None


def leaves_by_key(inputs: Inputs) -> tuple[dict[Key, Any], Any]:
    """All that the inputs hold, and the layout that puts it together again."""
    tree = dict(inputs) if isinstance(inputs, Mapping) else inputs
    found, layout = flatten_with_paths((tree,) if isinstance(tree, Tensor) else tree)
    return {_key_of(path): leaf for path, leaf in found}, layout


def is_batch(inputs: Inputs) -> bool:
    """Whether it holds several samples. Tensors in a tuple need no batch axis, so it has one."""
    if isinstance(inputs, Mapping):
        return any(is_batch(inputs.get(key, ())) for key in _ALWAYS_BATCHED)
    return isinstance(inputs, Tensor) and inputs.ndim > 1 and len(inputs) > 1


def samples_of(batch: Inputs) -> list[Inputs]:
    """A batch of one for each sample. Tensors as long as the first are cut; others are shared."""
    found, layout = flatten_with_paths(dict(batch) if isinstance(batch, Mapping) else batch)
    leaves = [leaf for _, leaf in found]
    lengths = [len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else None for leaf in leaves]
    count = next((length for length in lengths if length is not None), 0)
    if not count:
        raise InvalidInput("The batch has no samples. Pass tensors with samples along axis 0.")
    return [
        layout.unflatten(
            [
                leaf[i : i + 1] if n == count else leaf
                for leaf, n in zip(leaves, lengths, strict=True)
            ]
        )
        for i in range(count)
    ]


def is_one_real_tensor(inputs: Any) -> bool:
    """Also for what is no input at all, which `check_input` refuses."""
    if isinstance(inputs, Tensor):
        return inputs.is_floating_point() or inputs.is_complex() or inputs.dtype == torch.bool
    return not isinstance(inputs, tuple | Mapping)


def _key_of(path: tuple[Any, ...]) -> Key:
    steps = [getattr(step, fields(step)[0].name) for step in path]  # An index, a key or a name.
    return steps[0] if len(steps) == 1 else ".".join(map(str, steps))


def _may_vary(key: Key, tensor: Tensor) -> bool:
    if not tensor.numel() or tensor.dtype == torch.bool or tensor.layout != torch.strided:
        return False
    return tensor.is_floating_point() or not str(key).endswith("mask")


def _tokens_of(inputs: Inputs) -> tuple[str, ...]:
    """What a Hugging Face tokenizer has noted beside its ids, with its marks for spaces undone."""
    encodings = getattr(inputs, "encodings", None)
    marks = str.maketrans({"Ġ": " ", "▁": " ", "Ċ": "\n"})
    return tuple(token.translate(marks) for token in encodings[0].tokens) if encodings else ()
