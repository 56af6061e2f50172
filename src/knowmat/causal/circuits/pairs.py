"""The pairs of inputs, in batches, and the number that is read from each one's output."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.api.recording import recorded
from knowmat.core import pytorch
from knowmat.core.arguments import whole
from knowmat.core.class_names import class_names_of
from knowmat.core.classes import Outputs, choose, class_items
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Given, Inputs, Key, form_of, is_batch, leaves_by_key, samples_of
from knowmat.core.lengths import check_lengths
from knowmat.core.outputs import Model, Position, at_position, logits_of
from knowmat.core.padding import padding_of, real_positions

Metric = Callable[[Any, int], Tensor]


@dataclass(frozen=True)
class Question:
    """What is read from an output. The fields are the arguments of `circuit`."""

    target: Any = None
    against: Any = None
    at: Position | Sequence[Position] | None = -1
    metric: Metric | None = None


class Pairs:
    """They are checked, and copied, at once."""

    def __init__(self, model: Model, clean: Any, corrupt: Any, question: Question) -> None:
        ours, theirs = _listed(clean, "clean"), _listed(corrupt, "corrupt")
        if len(theirs) not in (1, len(ours)):
            raise InvalidInput(
                f"clean has {len(ours)} inputs and corrupt has {len(theirs)}. Pass equally many, "
                "or a single corrupt one."
            )
        if question.metric is not None and not (question.target is question.against is None):
            raise InvalidInput("metric= takes the place of target= and against=. Leave them out.")
        self.model, self.question = model, question
        self._clean = [Given(x) for x in ours]
        self._corrupt = [Given(x) for x in theirs] * (len(ours) // len(theirs))
        self._is_tensor = [isinstance(x, Tensor) for x in ours]
        self._varied: set[Key] = set()
        for number, x in enumerate(ours):
            check_lengths(model, x)
            self._varied |= self._differing(number)
        self._places = [_place(at) for at in self._for_each(question.at, "at")]
        self._paddings = [padding_of(model, given) for given in self._clean]
        self._targets = self._for_each(question.target, "target")
        self._againsts = self._for_each(question.against, "against")
        named = [item for item in self._targets + self._againsts if item is not None]
        self._names = class_names_of(model, class_items(named) if named else None)
        if question.target is None and question.metric is None:
            self._choose_targets()

    def __len__(self) -> int:
        return len(self._clean)

    def groups(self) -> list[list[int]]:
        """The pairs that can share a batch, the largest group first."""
        found: dict[Hashable, list[int]] = {}
        for number, given in enumerate(self._clean):
            forms = [(key, form_of(leaf)) for key, leaf in given.leaves.items()]
            tensors = [leaf for leaf in given.leaves.values() if isinstance(leaf, Tensor)]
            stacks = all(t.ndim and len(t) == 1 for t in tensors) and all(f for _, f in forms)
            is_shared = stacks and self.question.metric is None
            found.setdefault((given.structure, *forms) if is_shared else number, []).append(number)
        return sorted(found.values(), key=len, reverse=True)

    def size(self, number: int) -> int:
        return sum(tensor.numel() for tensor in self._clean[number].tensors.values())

    def batch(self, numbers: Sequence[int]) -> tuple[Model, Given, Given, list[Key]]:
        """A function with one output for each pair, its two inputs, and the keys that vary."""
        first = self._clean[numbers[0]]
        held = [f"0.{key}" for key in first.leaves if key not in self._varied]

        def joined(side: list[Given]) -> Given:
            keys = [key for key, leaf in first.leaves.items() if isinstance(leaf, Tensor)]
            stacked = {
                k: torch.cat([side[n].leaves[k] for n in numbers]) for k in keys if numbers[1:]
            }
            args, kwargs = side[numbers[0]].arguments(stacked)
            return Given((kwargs or args,), held)

        def function(inputs: Any) -> Tensor:
            return self._read(self._output(inputs, numbers), numbers)

        clean = joined(self._clean)
        return function, clean, joined(self._corrupt), list(clean.tensors)

    def _output(self, inputs: Any, numbers: Sequence[int]) -> Any:
        args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
        is_last = all(self._places[n] == -1 and self._paddings[n] is None for n in numbers)
        if is_last and self.question.metric is None and _takes_logits_to_keep(self.model):
            kwargs = {"logits_to_keep": 1, **kwargs}
        return self.model(*args, **kwargs)

    def _read(self, output: Any, numbers: Sequence[int]) -> Tensor:
        if self.question.metric is not None:
            found = self.question.metric(output, numbers[0])
            if not isinstance(found, Tensor) or found.numel() != 1:
                kind = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else repr(found)
                raise InvalidInput(
                    f"metric must return a tensor that holds one number, and not {kind:.40}. It "
                    "gets what the model returns for one input, and the pair's number."
                )
            return found.reshape(1)
        logits = logits_of(output)
        if len(numbers) > 1 and len(logits) != len(numbers):
            raise InvalidInput("The model's output does not start with the batch's samples.")
        with pytorch.without_modes():
            whole_shape = torch.empty(logits.shape, device="meta")
            each = whole_shape.split(1) if len(numbers) > 1 else [whole_shape]
            places = [self._entries(own, n) for own, n in zip(each, numbers, strict=True)]
        picked = logits.reshape(-1)[torch.tensor(places, device=logits.device)]
        return picked[:, 0] - picked[:, 1] if len(places[0]) == 2 else picked[:, 0]

    def _at_place(self, logits: Tensor, number: int) -> Tensor:
        """The default position counts only for (1, positions, classes)."""
        at = self._places[number]
        if at == -1 and logits.ndim != 3:
            return logits
        if isinstance(at, int) and logits.ndim < 3:
            raise InvalidInput(
                f"The model's output has shape {tuple(logits.shape)}, with no positions. Leave "
                "out at=."
            )
        return at_position(logits, real_positions(logits, at, self._paddings[number])[0])

    def _entries(self, logits: Tensor, number: int) -> list[int]:
        """Where a pair's target and its rival lie in the memory that `logits` is a view of."""
        own = self._at_place(logits, number)
        items = [
            item for item in (self._targets[number], self._againsts[number]) if item is not None
        ]
        try:
            chosen = choose(items, own.numel(), outputs=Outputs.of(own, self._names))
        except InvalidInput as error:
            raise InvalidInput(f"For pair {number}: {error}") from None
        if len(set(chosen)) < len(chosen):
            raise InvalidInput(f"Pair {number} has the same output as target and as against.")
        steps = np.array(np.unravel_index(chosen, own.shape or (1,))).T @ (own.stride() or (1,))
        return [int(own.storage_offset() + step) for step in steps]

    def _choose_targets(self) -> None:
        """The largest output at clean, against the largest other one at corrupt."""
        args, kwargs = self._clean[0].arguments({})
        with warnings.catch_warnings(action="ignore"):  # It refuses a model that a run would train.
            recorded(self.model, kwargs or args)
        for number in range(len(self)):
            tops = []
            for given in (self._clean[number], self._corrupt[number]):
                args, kwargs = given.with_tensors({}).arguments({})
                with torch.no_grad():
                    logits = logits_of(self._output(kwargs or args, [number]))
                own = self._at_place(logits, number).flatten()
                tops.append(choose("top2", len(own), own))
            self._targets[number] = tops[0][0]
            if self.question.against is None:
                self._againsts[number] = next((n for n in tops[1] if n != tops[0][0]), None)

    def _for_each(self, given: Any, name: str) -> list[Any]:
        items = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
        items = items.to_list() if hasattr(items, "to_list") else items
        if not isinstance(items, list):
            return [items] * len(self)
        if len(items) != len(self) or None in items:
            raise InvalidInput(
                f"{name} has {sum(item is not None for item in items)} entries for {len(self)} "
                "pairs. Give one for all, or one for each."
            )
        return list(items)

    def _differing(self, number: int) -> set[Key]:
        ours, theirs = self._clean[number], self._corrupt[number]
        if ours.leaves.keys() != theirs.leaves.keys():
            raise InvalidInput(f"The two inputs of pair {number} have other arguments.")
        found = set()
        for key, own in ours.leaves.items():
            other, name = theirs.leaves[key], "" if self._is_tensor[number] else f" in {key!r}"
            are_tensors = isinstance(own, Tensor) and isinstance(other, Tensor)
            if are_tensors and (own.shape, own.dtype) != (other.shape, other.dtype):
                forms = [f"{tuple(t.shape)} of {t.dtype}" for t in (own, other)]
                raise InvalidInput(
                    f"The two inputs of pair {number} differ in length or kind{name}: clean is "
                    f"{forms[0]}, and corrupt {forms[1]}. Each position is patched from the same "
                    "one, so reword a text until both have equally many tokens."
                )
            if own.to_dense().equal(other.to_dense()) if are_tensors else own == other:
                continue
            if key not in ours.tensors:
                raise InvalidInput(
                    f"The two inputs of pair {number} differ{name}, which is a mask or a setting. "
                    "If they differ in length before padding, reword a text until both have "
                    "equally many tokens."
                )
            found.add(key)
        if not found:
            raise InvalidInput(
                f"The two inputs of pair {number} are the same. Change in corrupt what the model "
                "needs for its answer, or leave the pair out."
            )
        return found


def _listed(inputs: Any, name: str) -> list[Inputs]:
    """A batch counts as the list of its samples."""
    if isinstance(inputs, tuple) and all(isinstance(x, Mapping) for x in inputs):
        inputs = list(inputs)  # As from `zip`. Any other tuple holds one input's arguments.
    items = inputs if isinstance(inputs, list) else [inputs]
    if not items or not all(isinstance(x, Tensor | tuple | Mapping) for x in items):
        raise InvalidInput(
            f"{name} is a list of inputs as the model takes them, or a batch; not {inputs!r:.40}. "
            'Tokenise each text, as in tokenizer(text, return_tensors="pt").'
        )
    if not isinstance(inputs, list):
        return samples_of(inputs) if is_batch(inputs) else items
    if (number := next((n for n, x in enumerate(items) if is_batch(x)), None)) is not None:
        first = next(t for t in leaves_by_key(items[number])[0].values() if isinstance(t, Tensor))
        raise InvalidInput(
            f"Input {number} of {name} has shape {tuple(first.shape)}, which is a batch. Give each "
            "a first axis of length 1, as with x[None], or pass one batch in place of the list."
        )
    return items


def _place(at: Any) -> Position | None:
    if isinstance(at, tuple):
        return tuple(whole(place, "at", None) for place in at)
    return None if at is None else whole(at, "at", None)


def _takes_logits_to_keep(model: Model) -> bool:
    """A Hugging Face language model then spares itself the vocabulary at other positions."""
    is_module = isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule)
    return is_module and "logits_to_keep" in inspect.signature(model.forward).parameters  # type: ignore[attr-defined]
