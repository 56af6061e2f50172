"""A model with several inputs, or with integer ones, traced as a function of one real vector."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core import pytorch
from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.core.given import Given, Key, Part, form_of, integer_columns
from knowmat.core.outputs import Model, Position, logits_of
from knowmat.core.padding import at_positions, padding_of, real_positions
from knowmat.trace.baseline import Start
from knowmat.trace.freeze import trace
from knowmat.trace.lookups import Lookups
from knowmat.trace.modules import call_model
from knowmat.trace.result import Trace

_FOR_PIXELS = "Convert pixels and other quantities to real numbers, as with x.float() / 255."


def trace_given(
    model: Model,
    given: Given,
    rule: str,
    at: Position | None,
    baseline: Given | None = None,
    changed: Collection[Key] = (),
    *,
    tracer: Callable[..., Trace] = trace,
) -> tuple[Trace, list[Part]]:
    """The trace at `given.joined`, and the inputs that have columns in it.

    Only a pass shows which integers are looked up, and in what precision. A wrong guess costs
    another.

    Args:
        changed: the inputs that a baseline changes. They have columns, looked up or not.
        tracer: does the job of `trace`.
    """
    dtype = _first_guess_of_dtype(model, given)
    while True:
        joined, x, start = Joined(model, given, at, changed), given.joined(dtype), None
        if baseline is not None:
            other = Joined(model, baseline, at, changed)
            start = Start(other, baseline.joined(dtype), integer_columns(joined.parts, x))
        frozen = tracer(joined, x, rule, start=start)
        first = joined.passes[0]
        unused = [key for n, key in enumerate(joined.integers) if n not in first.used]
        unused = [key for key in unused if key not in changed]
        if not unused and not first.needs_float64:
            break
        del frozen
        dtype = torch.float64 if first.needs_float64 else dtype
        for key in unused:
            given.keep_constant(key)
            if baseline is not None:
                baseline.keep_constant(key)
    return _without_inputs(frozen, joined), joined.parts


def _without_inputs(frozen: Trace, joined: "Joined") -> Trace:
    def again(**options: Any) -> Trace:
        return _without_inputs(frozen.again(**options), joined)

    return replace(frozen, weights=joined.weights_among(frozen.weights), again=again)


def _first_guess_of_dtype(model: Model, given: Given) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in given.tensors.values() if tensor.is_floating_point()]
    if not dtypes and isinstance(model, nn.Module):
        dtypes = [weight.dtype for weight in model.parameters() if weight.is_floating_point()][:1]
    return reduce(torch.promote_types, dtypes) if dtypes else torch.float32


class Joined(nn.Module):
    """Calls the model on the parts of one vector. A module, so that the model is left as found."""

    def __init__(
        self, model: Model, given: Given, at: Position | None, changed: Collection[Key]
    ) -> None:
        super().__init__()
        self.model, self.parts = model, given.parts()
        self._given, self._at, self._changed = given.with_tensors({}), at, changed
        self._padding = None if at is None else padding_of(model, given)
        self.integers = [part.key for part in self.parts if part.ids is not None]
        self.passes: list[Lookups] = []
        self._picked: list[tuple[Tensor, list[Any]]] = []  # An output's shape, and the positions.

    @property
    def beside(self) -> dict[Key, Tensor]:
        """The tensors that the model gets as they are, and not through x."""
        tensors, real = self._given.leaves.items(), self._given.tensors.keys() - set(self.integers)
        return {key: t for key, t in tensors if isinstance(t, Tensor) and key not in real}

    @property
    def form(self) -> Hashable | None:
        """All but the tensors' numbers, and where a padded text ends if it is read there.

        None if an argument may hold numbers that do not show."""
        forms = [(key, form_of(leaf)) for key, leaf in self._given.leaves.items()]
        if any(form is None for _, form in forms):
            return None
        columns = tuple(self._given.tensors), tuple(self._changed)
        real = None if self._padding is None else self._padding.real
        ends = None if real is None else tuple(real.cumsum(1).argmax(1).tolist())
        return self._given.structure, tuple(forms), columns, self._at, ends

    def with_integers_rolled(self) -> "Joined":
        rolled = {key: self._given.tensors[key].roll(1) for key in self.integers}
        return Joined(self.model, self._given.with_tensors(rolled), self._at, self._changed)

    def picks_as(self, recorded: "Joined") -> bool:
        """Whether `at` means the same position under this one's mask as in that one's pass."""
        like, places = recorded._picked[0]
        return real_positions(like, self._at, self._padding) == places

    def weights_among(self, storages: list[Tensor]) -> list[Tensor]:
        """The inputs, and the indices that are made from them, are no weights in any pass."""
        given, made = self._given, [tensor for lookups in self.passes for tensor in lookups.made]
        own = set(map(pytorch.storage_key, [*given.tensors.values(), *given.constants, *made]))
        return [data for data in storages if pytorch.storage_key(data) not in own]

    def __call__(self, x: Tensor) -> Tensor:
        """Not `forward`, since this is no layer of the model."""
        tensors, pieces = self._given.tensors, {self.parts[0].key: x}
        if len(self.parts) > 1:
            pieces = {part.key: x[0, part.columns].view(part.shape).clone() for part in self.parts}
        real = {k: t.to(tensors[k]) for k, t in pieces.items() if k not in self.integers}
        recorder = pytorch.innermost_mode()
        integers = [(tensors[key], pieces[key]) for key in self.integers]
        scales = not recorder.follows_decisions
        lookups = Lookups(integers, recorder.varies, recorder.python_reads, scales)
        for ids, stand_in in integers if recorder.follows_decisions else ():
            recorder.follow_integers(ids, stand_in)
        self.passes.append(lookups)
        recorder.lookups = lookups if self.integers else None
        positional, keywords = self._given.arguments(real)
        try:
            output = call_model(self.model, *positional, **keywords)
        except RuntimeError as error:
            if real or lookups.used or isinstance(error, KnowmatError):
                raise
            raise InvalidInput(
                f"The model failed on {self._kinds()} before it looked any up in an embedding: "
                f"{error}. If they are token ids, the text may be longer than the model's "
                f"positions. {_FOR_PIXELS}"
            ) from error
        finally:
            recorder.lookups = None
            lookups.close()
        if not (real or lookups.used or self._changed):
            raise InvalidInput(
                f"The model is given only {self._kinds()}, and looks none up in an embedding, so "
                f"the matrix would have no columns. {_FOR_PIXELS}"
            )
        logits = logits_of(output)
        if self._changed and not real:  # Integers may reach the output with no lookup.
            lookups.needs_float64 |= logits.dtype == torch.float64 != x.dtype
        with pytorch.without_modes():
            places = real_positions(logits, self._at, self._padding)
            self._picked.append((torch.empty(logits.shape, device="meta"), places))
        return at_positions(logits, places)

    def _kinds(self) -> str:
        return f"integers ({self._given.tensors[self.integers[0]].dtype})"
