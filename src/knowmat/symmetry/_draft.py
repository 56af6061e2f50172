"""What every symmetry starts from and ends with: a recorded copy, and the check against it."""

import gc
import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor, nn

from knowmat.core.arguments import whole
from knowmat.core.copying import copied
from knowmat.core.errors import (
    Inexact,
    InvalidInput,
    KnowmatError,
    TrainingMode,
    UnsupportedOperation,
)
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import own_model
from knowmat.symmetry._guard import (
    Condition,
    OtherPass,
    add_condition,
    refuse_unguarded,
    set_learning,
)
from knowmat.symmetry._operations import is_training
from knowmat.symmetry._record import output_tensors, record, weights_of

P = ParamSpec("P")

_LARGE = 1 << 26


def entry_point(symmetry: Callable[P, nn.Module]) -> Callable[P, nn.Module]:
    return leaves_as_found(torch.inference_mode(False)(torch.no_grad()(symmetry)))


class Draft:
    """A private copy of the model, to be changed in place, and what it computed before that."""

    def __init__(self, symmetry: str, model: nn.Module, x: Tensor, seed: int) -> None:
        model = own_model(model)
        _check_arguments(symmetry, model, x)
        seed = whole(seed, "seed", None)
        self.symmetry = symmetry
        self.generator = torch.Generator().manual_seed(seed % 2**64)
        self.x = x.detach()
        if sum(weight.nbytes for weight in model.parameters()) > _LARGE:
            gc.collect()  # A result and its guard refer to each other, so old ones linger.
        self.model = copied(getattr(model, "_orig_mod", model))  # Undoes torch.compile.
        self.weights = weights_of(self.model)
        self._changed: set[str] = set()
        with torch.random.fork_rng(devices=[]):
            state = torch.get_rng_state()
            try:
                self.recording, output = record(self.model, self.x)
            except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
                advice = "Call model.eval(), and pass" if model.training else "Pass"
                raise InvalidInput(
                    f"The model fails on x of shape {tuple(x.shape)} and dtype {x.dtype}: {error}. "
                    f"{advice} an input that it takes."
                ) from error
            random = not torch.equal(state, torch.get_rng_state())
        if random or any(map(is_training, self.recording.steps)):
            raise TrainingMode(
                "The model draws random numbers or uses batch statistics, so it has no one "
                "function to keep. Call model.eval() first."
            )
        expected = output_tensors(output)
        if not expected or not all(t.isfinite().all() for t in expected):
            raise InvalidInput(
                "The model must return finite tensors at x. Check its weights for NaN and infinity."
            )
        self._cases = [(self.x, expected), *self._other_inputs()]
        set_learning(self.model, True)  # Guards of earlier symmetries must follow this one.

    def uniform(self, count: int) -> Tensor:
        return torch.rand(count, generator=self.generator, dtype=torch.float64)

    def read(self, name: str) -> Tensor:
        return self.weights[name].detach().cpu().double()

    def write(self, name: str, value: Tensor) -> None:
        """Set a weight, to any shape. Modules that share it go on sharing it."""
        weight = self.weights[name]
        self._changed.add(name)
        if value.shape == weight.shape:
            weight.copy_(value)
        else:
            weight.data = value.to(weight).contiguous()

    def verified(self, result: nn.Module, condition: Condition | None = None) -> nn.Module:
        """`result`, once it has given the original's outputs at x and at other inputs.

        From then on it refuses a pass of which `condition` does not hold.
        """
        if condition is not None:
            add_condition(self.model, self.symmetry, condition, self._changed)
        # A wrong rule moves outputs by about their own size; rounding, even at depth, far less.
        eps = self.recording.eps
        tolerance = 1e-9 if eps < 1e-10 else eps ** (1 / 3)
        for x, expected in self._cases:
            try:
                actual = output_tensors(result(x.clone()))
            except OtherPass:  # The result refuses such an input, and serves those like x.
                continue
            except (RuntimeError, AttributeError, AssertionError, KnowmatError) as error:
                raise UnsupportedOperation(
                    f"After {self.symmetry} the model no longer runs on an input of shape "
                    f"{tuple(x.shape)}: {error} Its forward pass depends on the sizes or types of "
                    "its layers, or on the batch size; transform its submodules one by one."
                ) from error
            set_learning(self.model, False)
            for new, old in zip(actual, expected, strict=True):
                gap = _distance(new, old)
                if not gap <= tolerance:
                    raise Inexact(
                        f"{self.symmetry} moved the model's output by {gap:.1e}, relative, so the "
                        f"result is withheld. Either {old.dtype} is too narrow (try "
                        "model.double()), or the model reads weights or activations out of "
                        "PyTorch's sight, in NumPy or an extension."
                    )
        if self.symmetry != "deepen":  # It alone changes no weight.
            self._close_idle_layers()
        return result

    def _close_idle_layers(self) -> None:
        """A layer that the example does not reach has not followed the neurons around it."""
        read = self.recording.weights
        weights = self.model.named_parameters()
        idle = [name for name, weight in weights if weight.ndim > 1 and name not in read]
        for name in idle:
            layer = self.model.get_submodule(name.rpartition(".")[0])
            if name.endswith(".weight") and not any(layer.children()):
                layer.register_forward_pre_hook(refuse_unguarded)
        if idle:
            more = f" and {len(idle) - 1} more" if len(idle) > 1 else ""
            warnings.warn(
                f"The model does not use {idle[0]!r}{more} at x, so they stay as they are, and the "
                "result refuses a call that gives them changed neurons. If you need one, transform "
                "the original again with such an example.",
                stacklevel=7,
            )

    def _other_inputs(self) -> list[tuple[Tensor, list[Tensor]]]:
        """The original's output on a batch of other inputs, or on one if it takes no batch."""
        first, second = self._shuffled(), self._shuffled()
        join = torch.cat if first.ndim > 1 else torch.stack
        for other in (join([first, second]), first):
            try:
                return [(other, output_tensors(self.model(other.clone())))]
            except Exception:  # A model refuses a batch with whatever error it likes.
                continue
        return []

    def _shuffled(self) -> Tensor:
        """An input with x's range of values, which the model is therefore likely to accept."""
        flat = self.x.flatten()
        if flat.is_floating_point() and flat.min() == flat.max():
            flat = flat + self.uniform(len(flat)).to(flat)
        return flat[torch.randperm(len(flat), generator=self.generator)].reshape(self.x.shape)


def number(name: str, value: Any, valid: Callable[[float], bool], meaning: str) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or not valid(float(value)):
        raise InvalidInput(f"{name} must be {meaning}, not {value!r}.")
    return float(value)


def _check_arguments(symmetry: str, model: Any, x: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidInput(
            f"{symmetry} changes weights, so it needs an nn.Module, not a {type(model).__name__}. "
            "Wrap the call in a module that holds the model."
        )
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UnsupportedOperation(
            f"{symmetry} cannot see inside TorchScript. Pass the model as it was before scripting."
        )
    if not isinstance(x, Tensor) or not x.numel() or not x.isfinite().all():
        raise InvalidInput(
            "x must be a tensor of finite numbers: one example of the model's input."
        )


def _distance(new: Tensor, old: Tensor) -> float:
    if new.shape != old.shape:
        return math.inf
    new, old = new.cpu().double(), old.cpu().double()
    finite = old.isfinite()
    return float((new - old)[finite].norm() / old[finite].norm().clamp(min=1e-300))
