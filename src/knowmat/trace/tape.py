"""The recorded forward pass, with views and in-place writes already resolved."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.quiver import Arrow, Shape

_SCALARS = {int, float, bool, type(None)}
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


@dataclass(eq=False)
class Value:
    """One tensor at one moment of the pass.

    Attributes:
        varying: it is a real or complex function of the input. The others are constants.
        decided: it is a constant that the input chose, such as a comparison or an index.
        held: its numbers. Kept for constants, and where a rule needs them.
    """

    shape: Shape
    dtype: torch.dtype
    varying: bool
    decided: bool = False
    call: "Call | None" = None
    held: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        assert self.held is not None, "a rule declared affine asked for an activation"
        return self.held


Term = tuple[Value, list[Arrow]]
"""A varying value, and the arrows that it passes through in turn."""


@dataclass(frozen=True, eq=False)
class Frozen:
    """The frozen form of one output: the sum of `terms`, plus `bias`.

    Attributes:
        curved: the linear part is not the operation's derivative.
        steepness: the largest chord slope at an input near zero.
        inner: already frozen calls, for intermediate values that `terms` start from.
    """

    terms: list[Term]
    bias: Tensor | None = None
    curved: bool = False
    steepness: float = 0.0
    inner: tuple["Call", ...] = ()


def call_model(model: Callable[[Tensor], Any], x: Tensor) -> Any:
    """`model(x)`. This frame marks where the user's code starts, for `Place.here`."""
    return model(x)


@dataclass(frozen=True)
class Place:
    """Where in the user's code an operation ran."""

    operation: str
    module: nn.Module | None
    root: nn.Module | None
    line: str

    @staticmethod
    def here(operation: str) -> "Place":
        module = root = None
        line = ""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not call_model.__code__:
            code = frame.f_code
            if code is nn.Module._call_impl.__code__:
                root = frame.f_locals["self"]
                module = root if module is None else module
            elif not line and module is None and not code.co_filename.startswith(_LIBRARIES):
                line = f"{Path(code.co_filename).name}:{frame.f_lineno}"
            frame = frame.f_back
        return Place(operation, module, root, line)

    def __str__(self) -> str:
        text = f"`{self.operation}`"
        if self.module is not None and self.root is not None:
            path = next((n for n, m in self.root.named_modules() if m is self.module), "")
            kind = type(self.module).__name__
            text += f" in module '{path}' ({kind})" if path else f" in {kind}"
        return f"{text} at {self.line}" if self.line else text


@dataclass(eq=False)
class Call:
    """One operation on at least one varying value, in its out-of-place form.

    Attributes:
        args: every argument under its name in the schema, with a `Value` for each tensor.
        function: runs the operation on such arguments, with tensors for the values.
        frozen: given where the call is a mere view or copy, which needs no rule.
    """

    name: str
    args: dict[str, Any]
    place: Place | None
    function: Callable[..., Any] | None = None
    frozen: Frozen | None = None
    pointwise: bool = False
    outputs: list[Value] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def values(self) -> list[Value]:
        return leaves(list(self.args.values()), Value)

    @property
    def varying(self) -> list[Value]:
        """The distinct varying arguments."""
        return list(dict.fromkeys(value for value in self.values if value.varying))

    def run(self, tensor_of: Callable[[Value], Any], **changes: Any) -> list[Tensor]:
        """The operation's outputs on other tensors, with the arguments in `changes` replaced."""
        assert self.function is not None
        args = substituted(self.args, Value, tensor_of) | changes
        return leaves(self.function(args), Tensor)


@dataclass(eq=False)
class Tape:
    """What one forward pass did.

    Attributes:
        weights: the tensors that existed before the pass and took part in it.
        branched: Python code read a decision that the input made, as in `if x.sum() > 0`.
        decisions: the sizes of the constants that the input chose.
    """

    input: Value
    output: Value
    calls: list[Call]
    weights: list[Tensor]
    branched: bool
    decisions: set[int]

    @property
    def sizes(self) -> frozenset[int]:
        """The sizes of all tensors computed from the input."""
        return frozenset(math.prod(call.outputs[0].shape) for call in self.calls) | self.decisions


def leaves(tree: Any, kind: type) -> list[Any]:
    """The instances of `kind` in nested lists and tuples."""
    found = []
    for item in tree if isinstance(tree, (list, tuple)) else (tree,):
        if isinstance(item, (list, tuple)):
            found += leaves(item, kind)
        elif type(item) not in _SCALARS and isinstance(item, kind):
            found.append(item)
    return found


def substituted(args: Mapping[str, Any], kind: type, change: Callable[..., Any]) -> dict[str, Any]:
    """`args` with `change` applied to each instance of `kind`, also inside lists."""

    def visit(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [visit(part) for part in item]
        return change(item) if isinstance(item, kind) else item

    return {name: visit(item) for name, item in args.items()}
