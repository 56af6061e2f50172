"""The check that a result makes of each of its own forward passes.

A symmetry is chosen from the one pass that the example takes. Another shape, keyword or mode may
take another, so each pass is recorded, and a new one must allow the change that was made.
"""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from inspect import getattr_static
from itertools import zip_longest
from types import CodeType, FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from knowmat.core.errors import KnowmatError, TrainingMode, UnsupportedOperation
from knowmat.core.interrupts import leaves_as_found
from knowmat.symmetry import _operations as ops
from knowmat.symmetry._record import Activation, Recorder, Recording, Step, Weight, replaced
from knowmat.trace.tape import leaves

_GUARDED = ContextVar("guarded", default=False)


class OtherPass(UnsupportedOperation):
    """A result refuses a pass on which it would not be the original's function."""


class Condition(Protocol):
    """What one symmetry needs of a pass."""

    def learn(self, example: Recording) -> None: ...

    def holds(self, recording: Recording) -> bool: ...


class Guard:
    """Stands in for one module's `forward`, so that the module keeps its class.

    Hooks would not do: Ctrl-C skips them, and would leave the recorder on.

    Attributes:
        conditions: a symmetry's name and its condition, for each that was applied to the module.
        learning: the next passes are the example's, which others are compared with.
        changed: the names of the weights that those symmetries wrote.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.own_forward = module, vars(module).get("forward")
        self.conditions: list[tuple[str, Condition]] = []
        self.learning = True
        self.path: list[str] = []
        self.passed: set[int] = set()
        self.changed: set[str] = set()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own_forward or MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> CodeType:  # torch.export reads it.
        return self.__wrapped__.__code__

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"passed": set()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.__wrapped__, *args, **kwargs)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`function` is the module's `forward`, or another of its methods."""
        if torch.jit.is_tracing():  # Sizes are tensors there, so an untraced pass is checked.
            checked = partial(torch.no_grad()(self._run), function)
            _in_a_thread(checked, *replaced(args, Tensor.clone), **kwargs)
            return _guarded(function, nullcontext(), args, kwargs)
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(function, *args, **kwargs)

    @leaves_as_found
    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        statistics = [(buffer, buffer.clone()) for buffer in _running_statistics(self.module)]
        recorder = Recorder(self.module, leaves((args, kwargs)), lenient=True)
        try:
            output = _guarded(function, recorder, args, kwargs)
            recording = recorder.recording(output)
            if function == self.__wrapped__ or self.changed & recording.weights:
                _in_a_thread(self._check, recording, recorder.escaped)
        except KnowmatError:
            for buffer, before in statistics:
                buffer.copy_(before)
            raise
        except RuntimeError as error:
            widened = "widen" in dict(self.conditions) and recorder.steps and not self.learning
            if not widened or isinstance(error, torch.OutOfMemoryError):
                raise
            raise OtherPass(
                f"The result of widen fails on this call: {error}. If the original takes it, it "
                "does so on another path than the example, where not every layer was widened. "
                "Transform the original again with such an example."
            ) from error
        return output

    def _check(self, whole: Recording, escaped: list[Activation]) -> None:
        recording = _live(whole)
        path = [_described(step) for step in recording.steps]
        if self.learning:
            self.path, self.passed = path, set()
            for _, condition in self.conditions:
                condition.learn(recording)
        elif path != self.path:  # On the example's own path, only a hook takes values out.
            recording = _live(replace(whole, outputs=[*whole.outputs, *escaped]))
        signature = _signature(recording)
        if not self.learning and signature not in self.passed:
            for name, condition in self.conditions:
                if not condition.holds(recording):
                    raise self._refusal(name, recording.steps)
        self.passed.add(signature)

    def _refusal(self, symmetry: str, steps: list[Step]) -> KnowmatError:
        pairs = zip_longest(map(_described, steps), self.path, fillvalue="nothing more")
        departure = next((f"{new} in place of {old}" for new, old in pairs if new != old), None)
        if any(map(ops.is_training, steps)):
            cause = f"it runs {departure}" if departure else "of batch statistics or dropout"
            return TrainingMode(
                f"In training mode, the result of {symmetry} is not the original's function, "
                f"because {cause}. Call .eval() on it; it can be trained in eval mode too. "
                "`del result.forward` removes this check."
            )
        cause = f"runs {departure}" if departure else "has other shapes, arguments or outputs"
        return OtherPass(
            f"This call takes another path than the example that {symmetry} was given: it {cause}. "
            "There the changed weights would compute another function. Transform the original "
            "again with an example of this shape, in this mode; for other arguments, transform a "
            "module that passes them."
        )


class Method:
    """Stands in for a method that `forward` did not call on the example, such as `embed`."""

    def __init__(self, guard: Guard, name: str) -> None:
        self.guard, self.name = guard, name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return MethodType(getattr(type(self.guard.module), self.name), self.guard.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = vars(self.guard.module)
        if self.guard.learning:
            own.pop(self.name, None)
        elif own.get("forward") is self.guard and not _GUARDED.get() and leaves((args, kwargs)):
            return self.guard.call(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)


def add_condition(
    module: nn.Module, symmetry: str, condition: Condition, changed: Collection[str]
) -> None:
    """Guard `module`, which learns the condition from its next pass."""
    if not isinstance(guard := vars(module).get("forward"), Guard):
        guard = module.forward = Guard(module)
        for name in set(dir(type(module))) - set(dir(nn.Module)) - vars(module).keys():
            method = getattr_static(module, name)
            is_method = isinstance(method, FunctionType) and not name.startswith("__")
            if is_method and not str(method.__module__).startswith("torch."):
                vars(module)[name] = Method(guard, name)
    guard.conditions.append((symmetry, condition))
    guard.changed.update(changed)


def set_learning(model: nn.Module, learning: bool) -> None:
    for module in model.modules():
        if isinstance(guard := vars(module).get("forward"), Guard):
            guard.learning = learning


def refuse_unguarded(module: nn.Module, args: tuple[Tensor]) -> None:
    """A hook for a layer that the example did not reach, and that another method may call."""
    if not torch.jit.is_scripting():
        _require_guard(module)


def _require_guard(module: nn.Module) -> None:
    if not _GUARDED.get():
        raise OtherPass(
            f"{module} was not used on the symmetry's example, so it has not followed the neurons "
            "around it. Call it on the original, or transform a module whose forward uses it."
        )


def _guarded(
    function: Callable[..., Any], mode: AbstractContextManager[Any], args: Any, kwargs: Any
) -> Any:
    token = _GUARDED.set(True)
    try:
        with mode:
            return function(*args, **kwargs)
    finally:
        _GUARDED.reset(token)


def _in_a_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """A new thread is free of the caller's modes, tracers and function transforms."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function, *args, **kwargs).result()


def _running_statistics(model: nn.Module) -> list[Tensor]:
    norms = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return [buffer for norm in norms if norm.training for buffer in norm.buffers()]


def _live(recording: Recording) -> Recording:
    """Without the steps that lead to no output, weight or write, such as those of a hook."""
    needed, steps = set(recording.outputs), []
    for step in reversed(recording.steps):
        writes = (step.returns_operand and step.name not in ops.COPIES) or "out" in step.kwargs
        if writes or needed.intersection(step.outputs) or step.operands(Weight):
            needed.update(step.operands())
            steps.append(step)
    return replace(recording, steps=steps[::-1])


def _described(step: Step) -> str:
    weights = step.operands(Weight)
    return f"`{step.name}` with {weights[0].name!r}" if weights else f"`{step.name}`"


def _signature(recording: Recording) -> int:
    """Equal for two passes of the same calls, with the same wiring, shapes and arguments."""
    numbers: dict[Activation, int] = {}

    def plain(value: Activation | Tensor, indexes: bool = False) -> Any:
        if isinstance(value, Activation):
            return numbers.setdefault(value, len(numbers)), value
        return value.tolist() if indexes and not value.is_floating_point() else value.shape

    def call(step: Step) -> Any:
        parts = step.args, step.kwargs, step.outputs
        found = replaced(parts, lambda v: plain(v, step.name in ops.MOVES), Activation | Tensor)
        return step.index, step.name, step.returns_operand, found

    calls = list(map(call, recording.steps))
    return hash(repr((calls, list(map(plain, recording.outputs)), sorted(recording.opaque))))
