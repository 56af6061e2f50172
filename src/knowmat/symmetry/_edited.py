"""A model that runs its own `forward`, with some of its operations replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from knowmat.core.errors import TrainingMode, UnsupportedOperation
from knowmat.core.interrupts import leaves_as_found
from knowmat.symmetry._neurons import on_axis
from knowmat.symmetry._operations import batch_norm_arguments
from knowmat.symmetry._record import Recording, name_of, replaced, results_of
from knowmat.trace.marks import alias_of
from knowmat.trace.tape import leaves

Operation = Callable[[Sequence[Tensor]], Any]
"""A step, as a function of its operands that depend on the input."""


class Edit(nn.Module):
    def run(self, operation: Operation, operands: Sequence[Tensor]) -> Any:
        raise NotImplementedError


class Conjugate(Edit):
    """z ↦ after·f(before·z), with one `before` an operand. None stands for 1."""

    after: Tensor | None

    def __init__(self, before: Sequence[Tensor | None], after: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("after", after)
        for position, factors in enumerate(before):
            self.register_buffer(f"before{position}", factors)

    def run(self, operation: Operation, operands: Sequence[Tensor]) -> Any:
        scaled = [_times(z, getattr(self, f"before{i}")) for i, z in enumerate(operands)]
        result = operation(scaled)
        if not isinstance(result, Tensor):
            return type(result)((_times(result[0], self.after), *result[1:]))
        in_place, result = result is scaled[0], _times(result, self.after)
        return operands[0].copy_(result) if in_place and result is not operands[0] else result


class Append(Edit):
    """The operation, and then more layers."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def run(self, operation: Operation, operands: Sequence[Tensor]) -> Tensor:
        result, weight = operation(operands), next(self.layers.parameters())
        if result.ndim < weight.ndim - 1 or result.shape[1 - weight.ndim] != weight.shape[1]:
            raise _another_path("a layer of another width stands before the added one")
        return self.layers(result)


class Copy(Edit):
    """The identity, in place of the operation. Its result can be told from its operand."""

    def run(self, operation: Operation, operands: Sequence[Tensor]) -> Tensor:
        return operands[0].clone()


class Skip(Edit):
    """What pickles of format 1 hold in place of `Copy`."""

    def run(self, operation: Operation, operands: Sequence[Tensor]) -> Tensor:
        return operands[0]


class Identity(nn.Identity):
    """Where a folded batch norm stood. Recordings show it, under the name of its running mean."""

    def __init__(self, norm: str) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return folded_norm(input, self.norm, self.training)
        return input


def folded_norm(input: Tensor, norm: str, training: bool) -> Tensor:
    if has_torch_function((input,)):
        return handle_torch_function(folded_norm, (input,), input, norm, training)
    return input.view_as(input)  # Another object, so that a later reader of `input` shows.


class Edited(nn.Module):
    """`model`, with `edits[str(k)]` in place of the k-th operation that depends on its input.

    Running the model's own code keeps every batch size, image size and output type that it has.
    Call this module, not `model`: without the edits, its weights compute another function.

    Attributes:
        norms: the factors on the input of the k-th operation, where that is a batch norm.
    """

    norms: Mapping[int, Tensor] | None = None  # Pickles of format 1 have none, and no guard.

    def __init__(
        self,
        model: nn.Module,
        recording: Recording,
        edits: Mapping[int, Edit],
        norms: Mapping[int, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.edits = nn.ModuleDict({str(index): edits[index] for index in sorted(edits)})
        self.path = tuple(step.name for step in recording.steps)
        self.norms = dict(norms or {})
        self.training = model.training
        self.edits.train(model.training)

    @leaves_as_found
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        replay = _Replay(self, x)
        if replay.unguarded and (args or kwargs):
            raise _another_path("it has more arguments")
        with replay:
            output = self.model(x, *args, **kwargs)
        replay.advance(None)
        return output


class _Replay(TorchFunctionMode):
    def __init__(self, edited: Edited, x: Tensor) -> None:
        super().__init__()
        self.path = (*edited.path, None)
        self.edits: dict[str, Any] = dict(edited.edits.items())
        self.norms = edited.norms or {}
        only_deeper = {type(edit) for edit in self.edits.values()} == {Append}
        self.unguarded = edited.norms is None and not only_deeper
        self.index = 0
        self.reached = WeakIdKeyDictionary({x: None})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [t for t in leaves((args, kwargs)) if t in self.reached]
        if not operands:
            return func(*args, **kwargs)
        if func is alias_of:
            self.reached[alias := func(*args)] = None
            return alias

        def operation(tensors: Sequence[Tensor]) -> Any:
            queue = iter(tensors)
            new = replaced((args, kwargs), lambda t: next(queue) if t in self.reached else t)
            return func(*new[0], **new[1])

        name = name_of(func)
        edit = self.edits.get(str(self.index)) if name == self.path[self.index] else None
        got = batch_norm_arguments(func, args, kwargs) if name == "batch_norm" else {}
        if got.get("training") and self.unguarded:
            raise TrainingMode(
                "With batch statistics this model is not the original's function. Call .eval() on "
                "it, or transform the original again."
            )
        if got.get("training") and _fits(got["running_mean"], self.norms.get(self.index)):
            result = _with_batch_statistics(got, self.norms[self.index])
        else:
            result = func(*args, **kwargs) if edit is None else edit.run(operation, operands)
        if results := results_of(name, args, result):
            self.advance(name)
            for tensor in results:
                self.reached[tensor] = None
        return result

    def advance(self, name: str | None) -> None:
        if name != (expected := self.path[self.index]):
            found = f"`{name or 'return'}`, not `{expected or 'return'}`"
            raise _another_path(f"operation {self.index} is {found}")
        self.index += 1


def _another_path(how: str) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"On this call the model takes another path than on the example that it was transformed "
        f"with: {how}. Call it in eval mode, or transform the original again with an example of "
        "this shape and dtype."
    )


def _fits(mean: Tensor | None, factors: Tensor | None) -> bool:
    return mean is not None and factors is not None and mean.shape == factors.shape


def _with_batch_statistics(got: dict[str, Any], factors: Tensor) -> Tensor:
    """A batch norm of τ·z in training mode. The statistics would undo τ, so it normalises z."""
    z, mean, weight = got["input"], got["running_mean"], got["weight"]
    tau = factors.to(mean)
    original = {
        "input": z / on_axis(tau, 1 - z.ndim).to(z.dtype),
        "running_mean": mean / tau,
        "weight": tau if weight is None else weight * tau,
    }
    result = F.batch_norm(**(got | original))
    mean.copy_(original["running_mean"] * tau)
    return result


def _times(z: Tensor, factors: Tensor | None) -> Tensor:
    return z if factors is None else z * factors.to(z.dtype)
