"""A template in use: which inputs it serves, and when to compare it with the model's own pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from knowmat.core.outputs import Model
from knowmat.trace.joined import Joined
from knowmat.trace.record import moved
from knowmat.trace.replay.original import are_close
from knowmat.trace.replay.template import Held, Template

# Comparisons come at the 1st, 4th and 16th other input, and then at each multiple of this.
_PERIOD = 64


def inputs_of(function: Model, x: Tensor) -> list[Tensor]:
    """The tensors that a pass of `function` starts from."""
    return [x, *(function.beside.values() if isinstance(function, Joined) else ())]


class Replay:
    """A template that was recorded from `function(x)`.

    A replay's logits are not the model's own, so the rows' sums cannot show that it went wrong.
    Only the model's own pass can.

    Attributes:
        is_confirmed: it has agreed with that pass at an input other than x.
    """

    def __init__(self, template: Template, function: Model, x: Tensor) -> None:
        self.template, self._function, self._inputs = template, function, inputs_of(function, x)
        self.is_confirmed = False
        self._uses, self._largest = 0, 0.0

    def run(self, function: Model, x: Tensor) -> Held | None:
        """None unless the model would run the same steps there, and give a finite output."""
        recorded = self._function
        try:
            if isinstance(function, Joined) and not function.picks_as(recorded):  # type: ignore[arg-type]
                return None
            held = self.template.run(inputs_of(function, x))
        except Exception:  # If the input is at fault, the model's own pass will say how.
            return None
        if not held[0].isfinite().all():
            return None
        if isinstance(function, Joined) and isinstance(recorded, Joined):
            function.passes[:1] = recorded.passes[:1]
        return held

    def other_input(self) -> tuple[Model, Tensor]:
        """Real numbers are moved, and integers that have columns change places."""
        function, x = self._function, self._inputs[0]
        other = torch.empty_like(x).copy_(moved(x))
        return function.with_integers_rolled() if isinstance(function, Joined) else function, other

    def is_example(self, inputs: Sequence[Tensor]) -> bool:
        return all(map(torch.equal, inputs, self._inputs))

    def is_due(self) -> bool:
        """Counts a use at another input, and says whether to compare it."""
        self._uses += 1
        return not self.is_confirmed or self._uses in (4, 16) or self._uses % _PERIOD == 0

    def agrees(self, held: Held, output: Tensor) -> bool:
        """The largest output so far is the measure, since a lone one may pass through zero."""
        self._largest = max(self._largest, float(output.abs().max()))
        return are_close(held[0], output, self.template.eps, self._largest)

    def agreeing(self, function: Model, x: Tensor, output: Tensor) -> Held | None:
        """Fused steps round otherwise, which a quantiser can magnify. The plain ones must agree."""
        while (held := self.run(function, x)) is None or not self.agrees(held, output):
            if not self.template.stop_fusing():
                return None
        return held
