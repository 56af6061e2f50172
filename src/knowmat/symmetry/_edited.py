"""A model that runs its own `forward`, with some of its operations replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from knowmat.core.errors import UnsupportedOperation
from knowmat.symmetry._record import Recording, leaves, name_of, replaced, results_of

Operation = Callable[[Sequence[Tensor]], Any]
"""A step, as a function of its operands that depend on the input."""


class Edit(nn.Module):
    def run(self, operation: Operation, operands: Sequence[Tensor]) -> Any:
        raise NotImplementedError


class Conjugate(Edit):
    """z ↦ after·f(before·z), with one `before` an operand. None stands for 1."""

    after: Tensor | None

    def __init__(self, before: Sequence[Tensor | None], after: Tensor | None, in_place: bool):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("after", after)
        for position, factors in enumerate(before):
            self.register_buffer(f"before{position}", factors)

    def run(self, operation: Operation, operands: Sequence[Tensor]) -> Any:
        scaled = [_times(z, getattr(self, f"before{i}")) for i, z in enumerate(operands)]
        result = operation(scaled)
        if not isinstance(result, Tensor):
            return type(result)((_times(result[0], self.after), *result[1:]))
        result = _times(result, self.after)
        return operands[0].copy_(result) if self.in_place and result is not operands[0] else result


class Append(Edit):
    """The operation, and then more layers."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def run(self, operation: Operation, operands: Sequence[Tensor]) -> Tensor:
        return self.layers(operation(operands))


class Skip(Edit):
    """The identity, in place of the operation."""

    def run(self, operation: Operation, operands: Sequence[Tensor]) -> Tensor:
        return operands[0]


class Edited(nn.Module):
    """`model`, with `edits[str(k)]` in place of the k-th operation that depends on its input.

    Running the model's own code keeps every batch size, image size and output type that it has.
    Call this module, not `model`: without the edits, its weights compute another function.
    """

    def __init__(self, model: nn.Module, recording: Recording, edits: Mapping[int, Edit]) -> None:
        super().__init__()
        self.model = model
        self.edits = nn.ModuleDict({str(index): edits[index] for index in sorted(edits)})
        self.path = tuple(step.name for step in recording.steps)
        self.training = model.training
        self.edits.train(model.training)

    def forward(self, x: Tensor) -> Any:
        replay = _Replay(self, x)
        with replay:
            output = self.model(x)
        replay.advance(None)
        return output


class _Replay(TorchFunctionMode):
    def __init__(self, edited: Edited, x: Tensor) -> None:
        super().__init__()
        self.path = (*edited.path, None)
        self.edits: dict[str, Any] = dict(edited.edits.items())
        self.index = 0
        self.reached = WeakIdKeyDictionary({x: None})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [t for t in leaves((args, kwargs)) if t in self.reached]
        if not operands:
            return func(*args, **kwargs)

        def operation(tensors: Sequence[Tensor]) -> Any:
            queue = iter(tensors)
            new = replaced((args, kwargs), lambda t: next(queue) if t in self.reached else t)
            return func(*new[0], **new[1])

        name = name_of(func)
        edit = self.edits.get(str(self.index)) if name == self.path[self.index] else None
        result = func(*args, **kwargs) if edit is None else edit.run(operation, operands)
        if results := results_of(name, args, result):
            self.advance(name)
            for tensor in results:
                self.reached[tensor] = None
        return result

    def advance(self, name: str | None) -> None:
        if name != (expected := self.path[self.index]):
            raise UnsupportedOperation(
                f"On this input the model takes another path than on the example that it was "
                f"transformed with: operation {self.index} is `{name or 'return'}`, not "
                f"`{expected or 'return'}`. Transform the original again, in eval mode, with an "
                "example of this shape and dtype."
            )
        self.index += 1


def _times(z: Tensor, factors: Tensor | None) -> Tensor:
    return z if factors is None else z * factors.to(z.dtype)
