"""A tape as a graph of values, each of which can be run again, pushed and pulled."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from knowmat.quiver import Arrow, Conv, MatMul
from knowmat.trace import rules
from knowmat.trace.assemble import Forms
from knowmat.trace.attention import MATRIX_PRODUCTS
from knowmat.trace.secant.discrete import is_discrete
from knowmat.trace.tape import Call, Tape, Term, Value

_WEIGHT_LAYERS = {*MATRIX_PRODUCTS, "convolution", "_convolution"}
_FEWEST_BATCHED = 4  # Fewer runs of an operation are quicker one by one.


@dataclass(eq=False)
class Step:
    """How one value follows from others.

    Attributes:
        forms: the secant's terms for the values inside the operation, and last for `value`. Empty
            if no change comes to it, or none goes on to the output.
        bias: what an affine step adds.
    """

    call: Call
    value: Value
    number: int
    sources: list[Value]
    forms: list[tuple[Value, list[Term]]] = field(default_factory=list)
    bias: Tensor | None = None

    @cached_property
    def has_weights(self) -> bool:
        return has_weights(self.call)

    @cached_property
    def is_affine(self) -> bool:
        """In real numbers, so that its terms hold at any input."""
        call = self.call
        if not self.forms or call.choices or any(map(is_discrete, [self.value, *self.sources])):
            return False
        reads = rules.reads_values(call.name, call.args, lambda value: value.varying)
        return call.frozen is not None or not (reads or rules.is_masked(call.name))

    @cached_property
    def weights(self) -> MatMul | Conv | None:
        """Its arrow, if it is one weight layer whose channels can be computed one by one."""
        if not (self.has_weights and self.is_affine) or len(self.forms[-1][1]) != 1:
            return None
        ((_, path),) = self.forms[-1][1]
        arrow = path[0] if len(path) == 1 else None
        if type(arrow) is MatMul and not arrow.left and arrow.weight.layout == torch.strided:
            return arrow
        is_plain = type(arrow) is Conv and arrow.groups == 1 and not arrow.transposed
        return arrow if is_plain else None  # type: ignore[return-value]

    def pull(self, g: Tensor, sums: dict[Value, Tensor]) -> None:
        """Add the slopes at its sources to `sums`. `g` is a stack."""
        inner = {self.value: g}
        made = {value for value, _ in self.forms}
        for value, terms in reversed(self.forms):
            if (stack := inner.pop(value, None)) is None:
                continue
            for source, path in terms:
                add_to(inner if source in made else sums, source, pulled(path, stack))

    def run(self, stacks: Mapping[Value, Tensor]) -> Tensor:
        """The model's own operation on each row of the stacks. A stack of one serves all rows."""
        call = self.call
        if call.frozen is not None:
            parts = [pushed(path, stacks[source]) for source, path in call.frozen.terms]
            parts += [] if call.frozen.bias is None else [call.frozen.bias[None]]
            return sum(parts[1:], parts[0])
        reads, slot = _reads(call), call.outputs.index(self.value)
        given = [stacks[value] for value in reads]

        def one(*tensors: Tensor) -> Tensor:
            own = dict(zip(reads, tensors, strict=True))
            if call.name in ("copy", "fill"):
                return tensors[0].to(self.dtype).expand(self.value.shape)
            if call.stays_fused:  # Its kernel takes the last stride for 1.
                own = {v: t if t.stride(-1) == 1 else t.contiguous() for v, t in own.items()}
            return call.run(lambda v: own.get(call.choices.get(v, v), v.held))[slot]

        count = max(map(len, given))
        if count >= _FEWEST_BATCHED:
            axes = tuple(0 if len(stack) > 1 else None for stack in given)
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                return torch.vmap(one, axes)(*(s if len(s) > 1 else s[0] for s in given))
        rows = [one(*(stack[row % len(stack)] for stack in given)) for row in range(count)]
        return rows[0][None] if count == 1 else torch.stack(rows)

    @property
    def dtype(self) -> torch.dtype:
        """The model's own. The secant rule counts integers as real numbers."""
        return self.value.tensor.dtype if is_discrete(self.value) else self.value.dtype


class Steps(dict[Value, Step]):
    """The steps of a tape, in order. The input has none."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.input, self.output = tape.input, tape.output
        needed, found = {tape.output}, []
        for call in reversed(tape.calls):
            for value in reversed(call.outputs):
                if value.varying and value in needed:
                    found.append((call, value, _reads(call)))
                    needed.update(found[-1][2])
        for number, (call, value, sources) in enumerate(reversed(found)):
            self[value] = Step(call, value, number, sources)

    def take_forms(self, forms: Forms, biases: Mapping[Value, Tensor]) -> None:
        """The forms of an operation's inner values come just before its own."""
        waiting: list[tuple[Value, list[Term]]] = []
        for _, value, form in forms:
            waiting.append((value, form.terms))
            if (step := self.get(value)) is not None:
                step.forms, step.bias, waiting = waiting, biases.get(value), []
                made = {inner for inner, _ in step.forms}
                read = [s for _, terms in step.forms for s, _ in terms if s not in made]
                step.sources = list(dict.fromkeys([*step.sources, *read]))

    def readers(self) -> dict[Value, list[Value]]:
        found = defaultdict(list)
        for value, step in self.items():
            for source in step.sources:
                found[source].append(value)
        return found

    def before(self, ends: Iterable[Value], goes_on: Callable[[Value], bool]) -> list[Value]:
        """The ends and what they follow from, in order. It goes past a value only if `goes_on`."""
        found, waiting = set(ends), list(ends)
        while waiting:
            if (value := waiting.pop()) in self and goes_on(value):
                new = [source for source in self[value].sources if source not in found]
                found.update(new)
                waiting += new
        return self.in_order(found)

    def in_order(self, values: Iterable[Value]) -> list[Value]:
        return sorted(values, key=lambda value: self[value].number if value in self else -1)

    def private_to(
        self,
        own: Iterable[Value],
        readers: Mapping[Value, list[Value]],
        may_join: Callable[[Value], bool] = lambda _: True,
    ) -> set[Value]:
        """These values, and those that reach the output only through them."""
        found, waiting = set(own), list(own)
        while waiting:
            for source in self[waiting.pop()].sources:
                is_new = source in self and source not in found and may_join(source)
                if is_new and found.issuperset(readers[source]):
                    found.add(source)
                    waiting.append(source)
        return found


def has_weights(call: Call) -> bool:
    """Whether it is a product with a constant, or a whole module of experts."""
    return bool(call.steps) or (call.name in _WEIGHT_LAYERS and len(call.varying) == 1)


def pushed(path: list[Arrow], stack: Tensor) -> Tensor:
    for arrow in path:
        stack = arrow.push(stack)
    return stack


def pulled(path: list[Arrow], stack: Tensor) -> Tensor:
    for arrow in reversed(path):
        stack = arrow.pull(stack)
    return stack


def add_to(sums: dict[Value, Tensor], value: Value, stack: Tensor) -> None:
    sums[value] = sums[value] + stack if value in sums else stack


def _reads(call: Call) -> list[Value]:
    return list(dict.fromkeys([*call.varying, *call.choices.values()]))
