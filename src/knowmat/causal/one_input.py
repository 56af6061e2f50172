"""A model with several inputs, as a function of the real positions of one of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from knowmat.core.arguments import check_single, whole
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Given, Inputs, Key, main_parts
from knowmat.core.outputs import Model, Position, logits_of
from knowmat.core.padding import Padding, at_positions, padding_of, real_positions
from knowmat.trace.joined import trace_given


@dataclass(frozen=True, eq=False)
class OneInput:
    """Called on a changed `x`, it gives the model's logits at `at`.

    Attributes:
        real: which entries along the input's axis 1 are in `x`, if some are padding.
    """

    model: Model
    given: Given
    key: Key
    at: Position | None
    padding: Padding | None
    real: Tensor | None

    @staticmethod
    def of(model: Model, inputs: Inputs, hold: Iterable[Key], at: Position | None) -> "OneInput":
        if isinstance(inputs, Tensor):
            check_single(inputs)
        for place in () if at is None else at if isinstance(at, tuple) else (at,):
            whole(place, "at", None)
        given = Given(inputs, hold)
        parts = main_parts(given.parts())
        if len(parts) > 1 or parts[0].ids is not None:
            # Only a pass shows which integers are looked up. It also refuses training mode.
            parts = main_parts(trace_given(model, given, "chord", at)[1])
        if len(parts) > 1:
            first, *others = (part.key for part in parts)
            raise InvalidInput(
                f"{len(parts)} inputs have a heat map, and one is scored at a time. Name the "
                f"others in hold=, as hold={others} does for the map of {first!r}."
            )
        key, padding = parts[0].key, padding_of(model, given)
        real = None if padding is None else padding.real
        if real is not None:
            real = real[0] if real.shape == (1, *given.tensors[key].shape[1:2]) else None
        return OneInput(model, given, key, at, padding, real)

    @property
    def x(self) -> Tensor:
        return self.without_padding(self.given.tensors[self.key])

    def __call__(self, x: Tensor) -> Tensor:
        if self.real is not None:
            changed, x = x, self.given.tensors[self.key].clone()
            x[:, self.real] = changed
        positional, keywords = self.given.arguments({self.key: x})
        logits = logits_of(self.model(*positional, **keywords))
        return at_positions(logits, real_positions(logits, self.at, self.padding))

    def own_map(self, heatmap: Any) -> Any:
        if isinstance(heatmap, Mapping) and self.key in heatmap:
            heatmap = heatmap[self.key]
        return self.without_padding(np.asarray(heatmap) if isinstance(heatmap, list) else heatmap)

    def without_padding(self, values: Any) -> Any:
        """Cut along the first axis that is as long as the mask. Anything else is left as it is."""
        shape = tuple(getattr(values, "shape", ()))
        if self.real is None or len(self.real) not in shape:
            return values
        return values[(slice(None),) * shape.index(len(self.real)) + (self.real.tolist(),)]
