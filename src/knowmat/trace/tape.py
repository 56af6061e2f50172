"""The recorded forward pass, with views and in-place writes already resolved."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from knowmat.quiver import Arrow, Shape, View
from knowmat.trace.modules import ModuleCall, running, users_frames

_SCALARS = {int, float, bool, type(None)}
_SEQUENCES: Any = (list, tuple, type({}.values()))
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


@dataclass(eq=False, slots=True)
class Value:
    """One tensor at one moment of the pass.

    Attributes:
        varying: it is a real function of the input. The others are constants.
        decided: it is a constant that the input chose, such as a comparison or an index. Under
            the secant rule such a value is varying too.
        held: its numbers. Kept for constants, and where a rule needs them.
        is_recomputed: its numbers are not kept, since its call gives them again at little cost.
    """

    shape: Shape
    dtype: torch.dtype
    varying: bool
    decided: bool = False
    call: "Call | None" = None
    held: Tensor | None = None
    is_recomputed: bool = False

    @property
    def has_numbers(self) -> bool:
        return self.held is not None or self.is_recomputed

    @property
    def tensor(self) -> Tensor:
        if self.held is None and self.is_recomputed and self.call is not None:
            return self.call.run(lambda value: value.tensor)[0].to(self.dtype)
        assert self.held is not None, "a rule declared affine asked for an activation"
        return self.held


Term = tuple[Value, list[Arrow]]
"""A varying value, and the arrows that it passes through in turn."""


@dataclass(frozen=True, eq=False, slots=True)
class Frozen:
    """The frozen form of one output: the sum of `terms`, plus `bias`.

    Attributes:
        curved: the linear part is not the operation's derivative.
        steepness: the largest chord slope at an input near zero.
        inner: already frozen calls, for intermediate values that `terms` start from.
        taken_off: in place of `bias`, two tensors whose product is taken off.
    """

    terms: list[Term]
    bias: Tensor | None = None
    curved: bool = False
    steepness: float = 0.0
    inner: tuple["Call", ...] = ()
    taken_off: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True, slots=True)
class Place:
    """Where in the user's code an operation ran."""

    operation: str
    call: ModuleCall | None
    line: str

    @staticmethod
    def here(operation: str) -> "Place":
        for frame in users_frames():
            if name := _users_file(frame.f_code.co_filename):
                return Place(operation, running(), f"{name}:{frame.f_lineno}")
        return Place(operation, running(), "")

    def __str__(self) -> str:
        text = f"`{self.operation}`"
        if self.call is not None:
            module, root = self.call.module, self.call.root
            path = next((name for name, m in root.named_modules() if m is module), "")
            kind = type(module).__name__
            text += f" in module '{path}' ({kind})" if path else f" in {kind}"
        return f"{text} at {self.line}" if self.line else text


@cache
def _users_file(path: str) -> str | None:
    return None if path.startswith(_LIBRARIES) else os.path.basename(path)


@dataclass(eq=False, slots=True)
class Call:
    """One operation on at least one varying value, in its out-of-place form.

    Attributes:
        args: every argument under its name in the schema, with a `Value` for each tensor.
        function: runs the operation on such arguments, with tensors for the values.
        stays_fused: it is an attention that was not spelled out.
        is_ragged: a decision set the shape of its result.
        choices: under the secant rule, the value behind each mask or index among its constants.
        steps: the calls that it stands for, if it is a whole module.
        frozen: given where the call is a mere view or copy, which needs no rule.
    """

    name: str
    args: dict[str, Any]
    place: Place | None
    function: Callable[..., Any] | None = None
    frozen: Frozen | None = None
    pointwise: bool = False
    outputs: list[Value] = field(default_factory=list)
    stays_fused: bool = False
    is_ragged: bool = False
    choices: dict[Value, Value] = field(default_factory=dict)
    steps: Sequence["Call"] = ()
    _values: list[Value] | None = field(default=None, init=False)

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def values(self) -> list[Value]:
        if self._values is None:
            self._values = leaves(self.args.values(), Value)
        return self._values

    @property
    def varying(self) -> list[Value]:
        """The distinct varying arguments."""
        found = [value for value in self.values if value.varying]
        return found if len(found) < 2 else list(dict.fromkeys(found))

    def take(self, args: dict[str, Any]) -> None:
        self.args, self._values = args, None

    def run(self, tensor_of: Callable[[Value], Any], **changes: Any) -> list[Tensor]:
        """The operation's outputs on other tensors, with the arguments in `changes` replaced."""
        assert self.function is not None
        args = substituted(self.args, Value, tensor_of) | changes
        return leaves(self.function(args), Tensor)


@dataclass(frozen=True, eq=False)
class Mark:
    """A module's first input or its output: `value`, or the part of it that `view` takes.

    `shape` is the tensor's. A constant has no `value`. If `is_shared`, others than the module's
    caller may read the output.
    """

    call: ModuleCall
    is_input: bool
    shape: Shape
    value: Value | None
    view: View | None
    is_shared: bool


@dataclass(eq=False)
class Tape:
    """What one forward pass did.

    Attributes:
        weights: the tensors that existed before the pass and took part in it.
        branched: Python code read a decision that the input made, as in `if x.sum() > 0`.
        apart: the input is a batch whose samples were followed, and did not affect one another.
        straight_through: steps in an autograd `Function`, which has a gradient of its own.
        marks: what went into and came out of each module, in the order of the pass.
        hidden: the module calls that `calls` does not show.
        read_by_python: under the secant rule, values whose memory Python code has looked at.
    """

    input: Value
    output: Value
    calls: list[Call]
    weights: list[Tensor]
    branched: bool
    apart: bool
    straight_through: set[Call]
    marks: list[Mark]
    hidden: set[ModuleCall] = field(default_factory=set)
    read_by_python: set[Value] = field(default_factory=set)

    @property
    def has_hooks(self) -> bool:
        """Whether a module that ran has forward hooks of its own."""
        modules = (mark.call.module for mark in self.marks)
        return any(module._forward_hooks or module._forward_pre_hooks for module in modules)

    def keep_needed(self) -> None:
        """Drop the calls that the output does not depend on."""
        needed, kept, dropped = {self.output}, [], []
        for call in reversed(self.calls):
            if needed.isdisjoint(call.outputs):
                dropped.append(call)
            else:
                kept.append(call)
                needed.update(call.varying)
        self.calls[:] = kept[::-1]
        release(dropped)

    def copy(self) -> "Tape":
        """Another tape of the same pass, with calls and values of its own."""
        values: dict[Value, Value] = {}
        calls: dict[Call, Call] = {}

        def own(value: Value) -> Value:
            if (found := values.get(value)) is None:
                found = values[value] = replace(value, call=value.call and calls[value.call])
            return found

        for call in self.calls:
            args, form = substituted(call.args, Value, own), call.frozen
            if form is not None:
                form = replace(form, terms=[(own(value), path) for value, path in form.terms])
            calls[call] = new = replace(call, args=args, frozen=form, choices={})
            new.outputs = list(map(own, call.outputs))
        return replace(
            self,
            input=own(self.input),
            output=own(self.output),
            calls=list(calls.values()),
            straight_through={calls[call] for call in self.straight_through if call in calls},
            marks=[replace(mark, value=mark.value and own(mark.value)) for mark in self.marks],
        )

    def release(self) -> None:
        release(self.calls)
        self.calls.clear()


def release(calls: Sequence[Call]) -> None:
    """Cut the links from values to their calls, so that no circle keeps the numbers alive."""
    for call in calls:
        release(call.steps)
        for value in call.outputs:
            value.call = None


def leaves(tree: Any, kind: Any = Tensor) -> list[Any]:
    """The instances of `kind` in nested lists, tuples and mappings, in order."""
    found = []
    for item in tree if isinstance(tree, _SEQUENCES) else (tree,):
        own = type(item)
        if own is kind:
            found.append(item)
        elif own in _SCALARS:
            continue
        elif isinstance(item, _SEQUENCES):
            found += leaves(item, kind)
        elif isinstance(item, kind):
            found.append(item)
        elif isinstance(item, Mapping):
            found += leaves(list(item.values()), kind)
    return found


def substituted(args: Mapping[str, Any], kind: type, change: Callable[..., Any]) -> dict[str, Any]:
    """`args` with `change` applied to each instance of `kind`, also inside lists."""
    return {
        name: item if type(item) in _SCALARS else _changed(item, kind, change)
        for name, item in args.items()
    }


def _changed(item: Any, kind: type, change: Callable[..., Any]) -> Any:
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, _SEQUENCES):
        return [part if type(part) in _SCALARS else _changed(part, kind, change) for part in item]
    return item
