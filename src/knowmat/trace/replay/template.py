"""One recorded pass, which takes the numbers of any input that leads through the same steps."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from knowmat.core.interrupts import undone
from knowmat.core.memory import return_freed_memory, without_collections
from knowmat.core.pytorch import exact
from knowmat.trace import room
from knowmat.trace.freeze import Freezer
from knowmat.trace.replay.weights import Weights
from knowmat.trace.result import Trace
from knowmat.trace.script.fusing import fused
from knowmat.trace.script.program import Program, needed_steps
from knowmat.trace.script.scribe import Script
from knowmat.trace.tape import Tape, Value, leaves

T = TypeVar("T")
Held = list[Tensor]
"""What a tape holds at one input. The model's output comes first."""


class Template:
    """Between uses its tape holds only constants, so nothing of one input can reach another.

    Args:
        like: has the dtype and the device of x.
        fingerprint: that of the model's weights.

    Attributes:
        eps: the precision of the narrowest dtype in the pass.
    """

    def __init__(
        self,
        tape: Tape,
        script: Script,
        rule: str,
        like: Tensor,
        weights: Weights,
        fingerprint: str,
    ) -> None:
        self._tape, self._device, self._lock = tape, like.device, threading.Lock()
        self.fingerprint, self.packing = fingerprint, weights.packing
        values = [
            tape.input,
            tape.output,
            *(v for c in tape.calls for v in (*c.values, *c.outputs)),
        ]
        values = list(dict.fromkeys(values))
        self.eps = max(torch.finfo(v.dtype).eps for v in values if v.dtype.is_floating_point)
        kept = (value for value in values if value in script.held and not value.is_recomputed)
        self._held = list(dict.fromkeys([tape.output, *kept]))
        self._changing = [v for v in values if v.varying or v in script.held]
        self._masked = list(script.masks)
        self._forms = {call: call.frozen for call in script.biases if call.frozen}
        wanted = [script.held[value] for value in self._held]
        wanted += [*script.masks.values(), *(script.biases[call] for call in self._forms)]
        steps = needed_steps(script.steps, wanted)
        self._bytes = sum(math.prod(v.shape) * v.dtype.itemsize for v in set(wanted))
        self._unbind()
        for value in (*values, *leaves([step.args for step in steps], Value)):
            if value.held is not None:
                value.held = weights.own(value.held)
        self._plain = self._program = Program(steps, script.inputs, wanted, script.strides)
        if self.packing is not None:
            with exact(self._device):
                steps = fused(steps, wanted, self.packing)
            self._program = Program(steps, script.inputs, wanted, script.strides)
        self._freezer = None
        if rule != "secant":
            self._freezer = Freezer(tape, rule, like)
            self._freezer.keep_constant_forms()
            self._unbind()

    def __del__(self) -> None:
        self._tape.release()

    def run(self, inputs: Sequence[Tensor]) -> Held:
        if self._bytes >= room.LARGE_TAPE:
            return_freed_memory()  # A recording's holes in the heap would not be used again.
            room.require(self._bytes, self._device)
        with exact(self._device):
            return self._program.run(inputs)

    def stop_fusing(self) -> bool:
        """Run the model's own operations from now on. Returns whether that is a change."""
        was_fused, self._program = self._program is not self._plain, self._plain
        return was_fused

    def frozen(self, held: Held, given: Tensor, again: Callable[..., Trace]) -> Trace:
        freezer = self._freezer
        assert freezer is not None
        return self._with(held, lambda: freezer.frozen(given, again))

    def tape(self, held: Held) -> Tape:
        """A tape of its own, for the secant rule, which rewrites the two that it is given."""
        return self._with(held, self._tape.copy)

    def _with(self, held: Held, use: Callable[[], T]) -> T:
        def work() -> T:
            self._bind(held)
            return use()

        with self._lock, without_collections():
            return undone(work, self._unbind)

    def _bind(self, held: Held) -> None:
        given = iter(held)
        for value, tensor in zip(self._held, given, strict=False):
            value.held = tensor
        for call, mask in zip(self._masked, given, strict=False):
            call.args["on"] = mask
        for (call, form), bias in zip(self._forms.items(), given, strict=False):
            call.frozen = replace(form, bias=bias)

    def _unbind(self) -> None:
        for value in self._changing:
            value.held = None
        for call in self._masked:
            call.args.pop("on", None)
        for call in self._forms:
            call.frozen = None
