"""A model with several inputs, or with integer ones, traced as a function of one real vector."""

from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core import pytorch
from knowmat.core.baseline import check_unchanged
from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.core.given import Given, Part, integer_columns
from knowmat.core.outputs import Model, Position, logits_of
from knowmat.core.padding import at_positions, padding_of, real_positions
from knowmat.trace.freeze import Start, Trace, trace
from knowmat.trace.lookups import Lookups
from knowmat.trace.modules import call_model

_FOR_PIXELS = "Convert pixels and other quantities to real numbers, as with x.float() / 255."


def trace_given(
    model: Model, given: Given, rule: str, at: Position | None, baseline: Given | None = None
) -> tuple[Trace, list[Part]]:
    """The trace at `given.joined`, and the inputs that have columns in it.

    Only a pass shows which integers are looked up, and in what precision. A wrong guess costs
    another.
    """
    dtype = _first_guess_of_dtype(model, given)
    while True:
        joined = _Joined(model, given, at)
        start = None if baseline is None else _start(model, baseline, at, dtype)
        frozen = trace(joined, given.joined(dtype), rule, start=start)
        first = joined.passes[0]
        unused = [key for n, key in enumerate(joined.integers) if n not in first.used]
        if not unused and not first.needs_float64:
            break
        dtype = torch.float64 if first.needs_float64 else dtype
        for key in unused:
            if baseline is not None:
                check_unchanged(key, baseline.tensors[key], given.tensors[key])
                baseline.keep_constant(key)
            given.keep_constant(key)
    return _without_inputs(frozen, given, joined), joined.parts


def _start(model: Model, baseline: Given, at: Position | None, dtype: torch.dtype) -> Start:
    x = baseline.joined(dtype)
    return Start(_Joined(model, baseline, at), x, integer_columns(baseline.parts(), x))


def _without_inputs(frozen: Trace, given: Given, joined: "_Joined") -> Trace:
    """The inputs, and the indices that are made from them, are no weights in any pass."""
    made = [tensor for lookups in joined.passes for tensor in lookups.made]
    own = set(map(pytorch.storage_key, [*given.tensors.values(), *given.constants, *made]))
    weights = [data for data in frozen.weights if pytorch.storage_key(data) not in own]

    def again(**options: Any) -> Trace:
        return _without_inputs(frozen.again(**options), given, joined)

    return replace(frozen, weights=weights, again=again)


def _first_guess_of_dtype(model: Model, given: Given) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in given.tensors.values() if tensor.is_floating_point()]
    if not dtypes and isinstance(model, nn.Module):
        dtypes = [weight.dtype for weight in model.parameters() if weight.is_floating_point()][:1]
    return reduce(torch.promote_types, dtypes) if dtypes else torch.float32


class _Joined(nn.Module):
    """Calls the model on the parts of one vector. A module, so that the model is left as found."""

    def __init__(self, model: Model, given: Given, at: Position | None) -> None:
        super().__init__()
        self.model, self.parts = model, given.parts()
        self._given, self._at = given, at
        self._padding = None if at is None else padding_of(model, given)
        self.integers = [part.key for part in self.parts if part.ids is not None]
        self.passes: list[Lookups] = []

    def __call__(self, x: Tensor) -> Tensor:
        """Not `forward`, since this is no layer of the model."""
        tensors, pieces = self._given.tensors, {self.parts[0].key: x}
        if len(self.parts) > 1:
            pieces = {part.key: x[0, part.columns].view(part.shape).clone() for part in self.parts}
        real = {k: t.to(tensors[k]) for k, t in pieces.items() if k not in self.integers}
        recorder = pytorch.innermost_mode()
        integers = [(tensors[key], pieces[key]) for key in self.integers]
        for ids, stand_in in integers:
            recorder.note_integers(ids, stand_in)
        lookups = Lookups(integers, recorder.varies, recorder.note_lookup)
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
        if not real and not lookups.used:
            raise InvalidInput(
                f"The model is given only {self._kinds()}, and looks none up in an embedding, so "
                f"the matrix would have no columns. {_FOR_PIXELS}"
            )
        logits = logits_of(output)
        with pytorch.without_modes():
            places = real_positions(logits, self._at, self._padding)
        return at_positions(logits, places)

    def _kinds(self) -> str:
        return f"integers ({self._given.tensors[self.integers[0]].dtype})"
