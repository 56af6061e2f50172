"""A script's steps, laid out to run with little work between them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from knowmat.quiver import Shape
from knowmat.trace.script.steps import Diverged, Step
from knowmat.trace.tape import Value, leaves, substituted


class _Line(NamedTuple):
    """A step, with the number of a slot for each value.

    Attributes:
        args: with the constants in place.
        reads: (place among `args`, slot, the strides that it must have unless it is contiguous).
        lists: the places of lists that hold varying values.
        last: the slots that no later line reads.
    """

    run: Callable[..., Any]
    args: list[Any]
    reads: list[tuple[int, int, Shape | None]]
    lists: list[int]
    keywords: list[str]
    writes: list[tuple[int, Value] | None]
    last: list[int]


def needed_steps(steps: Sequence[Step], wanted: Sequence[Value]) -> list[Step]:
    """The conditions, and the steps that those and the `wanted` values come from."""
    needed, kept = set(wanted), []
    for step in reversed(steps):
        if step.is_condition or not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.update(step.reads)
    return kept[::-1]


class Program:
    """Takes the tensors of `inputs` to those of `wanted`, or raises `Diverged`."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Value],
        wanted: Sequence[Value],
        strides: Mapping[Value, Shape],
    ) -> None:
        made = (out for step in steps for out in step.outputs if out is not None)
        self._slots = {value: slot for slot, value in enumerate([*inputs, *made])}
        self._wanted = [self._slots[value] for value in wanted]
        self._lines: list[_Line] = []
        read_later = set(self._wanted)
        for step in reversed(steps):
            touched = {self._slots[v] for v in (*step.reads, *step.outputs) if v is not None}
            self._lines.append(self._line(step, strides, list(touched - read_later)))
            read_later |= touched
        self._lines.reverse()

    def _line(self, step: Step, strides: Mapping[Value, Shape], last: list[int]) -> _Line:
        slots = self._slots
        args = list(substituted(step.args, Value, lambda v: v if v.varying else v.tensor).values())
        reads = [
            (place, slots[item], None if step.takes_any_layout else strides[item])
            for place, item in enumerate(args)
            if isinstance(item, Value)
        ]
        lists = [p for p, item in enumerate(args) if isinstance(item, list) and leaves(item, Value)]
        keywords = list(step.args)[len(args) - step.keywords :]
        writes = [None if out is None else (slots[out], out) for out in step.outputs]
        return _Line(step.run, args, reads, lists, keywords, writes, last)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        slots = self._slots
        held: list[Any] = [*inputs, *[None] * (len(slots) - len(inputs))]
        for run, constants, reads, lists, keywords, writes, last in self._lines:
            args = constants.copy()
            for place, slot, strides in reads:
                tensor = held[slot]
                is_as_recorded = strides is None or tensor.stride() == strides
                args[place] = tensor if is_as_recorded else tensor.contiguous()
            for place in lists:
                args[place] = [held[slots[v]] if type(v) is Value else v for v in args[place]]
            if keywords:
                first = -len(keywords)
                result = run(*args[:first], **dict(zip(keywords, args[first:], strict=True)))
            else:
                result = run(*args)
            results = (result,) if type(result) is Tensor else leaves(result, Tensor)
            if len(results) != len(writes):
                raise Diverged
            for write, tensor in zip(writes, results):  # noqa: B905
                if write is not None:
                    slot, value = write
                    if tensor.shape != value.shape:
                        raise Diverged
                    # An operation in place keeps the dtype, where its plain form may widen it.
                    held[slot] = tensor if tensor.dtype is value.dtype else tensor.to(value.dtype)
            for slot in last:
                held[slot] = None
        return [held[slot] for slot in self._wanted]
