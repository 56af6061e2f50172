"""What `intervene` returns."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.causal.editing.locating import Called, located, outermost_modules
from knowmat.causal.editing.running import Change, ChangingRun, Located, Moved
from knowmat.causal.editing.setting import Key, Means, Setting
from knowmat.causal.parts import PartName
from knowmat.core import pytorch
from knowmat.core.errors import TrainingMode
from knowmat.core.given import Given, Inputs, form_of, leaves_by_key
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model, Wrapper
from knowmat.core.padding import padding_of
from knowmat.core.referred import referred
from knowmat.trace.layers import INPUT, module_paths, no_such_layer
from knowmat.trace.tape import leaves

_FORMS_KEPT = 256


@dataclass(frozen=True, eq=False)
class Edit:
    """`values` and `where` are as in `Setting`."""

    parts: Sequence[PartName]
    values: Tensor | dict[Key, Tensor]
    where: Tensor | None


class Edited:
    """A function that runs a model with some parts set. The model itself stays as it is."""

    def __init__(self, model: Model, edits: Sequence[Edit]) -> None:
        self.model, self.edits = model, list(edits)
        self._parts = [part for edit in edits for part in edit.parts]
        self._indexed = [part for part in self._parts if part.is_indexed]
        self._places: dict[Hashable, Located] = {}
        self._paths: Mapping[nn.Module, str] | None = None
        if isinstance(model, nn.Module):
            self._paths = module_paths([_named_module(model)])
            self._refuse_unknown_names([path for path in self._paths.values() if path])
        with suppress(TypeError, ValueError):  # A mask is known by its parameter's name.
            self.__signature__ = inspect.signature(getattr(model, "forward", model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.model, *args, **kwargs)

    def __repr__(self) -> str:
        names = ", ".join(part.text for part in self._parts)
        return f"<{type(self.model).__name__} with {names} set>"

    def take_values_at(self, sources: Sequence[Inputs]) -> None:
        """Each part of the last edit gets its mean over these inputs, under the earlier edits."""
        means, roots = Means(), (own for own in referred(self.model) if isinstance(own, nn.Module))
        modules = (module for root in roots for module in root.modules() if module.training)
        if any(getattr(module, "track_running_stats", False) for module in modules):
            raise TrainingMode(
                "The model is in training mode, so running it at source would update its running "
                "statistics. Call model.eval() first."
            )
        for source in sources:
            given = Given(source)
            padding = padding_of(self.model, given)
            means.real = None if padding is None else padding.real
            with torch.no_grad():
                self._changed(Called(self.model, *given.arguments({})), means)
            means.end_run()
        self.edits[-1] = replace(self.edits[-1], values=means.found())

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the model, or one of its methods."""
        return self._changed(Called(function, args, kwargs))

    @leaves_as_found
    def in_steps(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method that may call the model many times, or never, as `generate` does."""
        assert isinstance(self.model, nn.Module) and self._paths is not None
        settings = [Setting(e.values, e.where, method.__name__ == "generate") for e in self.edits]
        run = _InSteps(self._paths, self.edits, settings, _named_module(self.model))
        return self._finished(run, partial(method, *args, **kwargs), must_run=False)

    @leaves_as_found
    def _changed(self, called: Called, means: Means | None = None) -> Any:
        """Inputs of one form mostly have their heads in the same places, so those are kept."""
        if self._paths is None:
            self._paths = module_paths(outermost_modules(called))
        form = _form_of(called) if self._indexed else None
        if form in self._places:
            with suppress(Moved):
                return self._run_with(called, self._places[form], means)
        places = located(called, self._paths, self._indexed) if self._indexed else Located()
        if form is not None and len(self._places) < _FORMS_KEPT:
            self._places[form] = places
        return self._run_with(called, places, means)

    def _run_with(self, called: Called, places: Located, means: Means | None) -> Any:
        changes: list[Change] = [Setting(e.values, e.where, grows=False) for e in self.edits]
        if means is not None:
            changes[-1] = means.start_run()
        edits = [(edit.parts, change) for edit, change in zip(self.edits, changes, strict=True)]
        run = ChangingRun(self._paths or {}, edits)
        run.located = places
        return self._finished(run, partial(called.function, *called.args, **called.kwargs))

    def _finished(self, run: ChangingRun, work: Callable[[], Any], must_run: bool = True) -> Any:
        with pytorch.eager():
            output = run.of(work)
        run.check_heads()
        for part in self._parts if must_run or run.layers else ():
            if part not in run.met:
                raise no_such_layer(part.layer, list(filter(None, run.layers)))
        return output

    def _refuse_unknown_names(self, paths: list[str]) -> None:
        """Only a run shows the modules that are not registered, and attention outside any."""
        for part in self._parts:
            bare = part.layer.removesuffix(INPUT).partition("#")[0]
            is_unlisted = any(step[:1].isupper() for step in bare.split("."))
            is_known = bare in ("", "attention") or any(map(PartName(bare, bare).matches, paths))
            if not (is_known or is_unlisted):
                raise no_such_layer(part.layer, paths)


class EditedModule(Wrapper):
    """`Edited` as a module, which has the model's weights, settings and methods."""

    def __init__(self, edited: Edited) -> None:
        super().__init__()
        assert isinstance(edited.model, nn.Module)
        self.model, self.training = edited.model, edited.model.training
        self.forward = edited

    @property
    def wrapped(self) -> nn.Module:
        return _named_module(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Not as other modules are called, since this is no layer of the model."""
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The model's layers stay out of reach, since calling one would set nothing."""
        with suppress(AttributeError):
            return super().__getattr__(name)
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        found, edited = getattr(self.model, name), vars(self)["forward"]
        if isinstance(found, nn.Module):
            raise AttributeError(f"{name} would run with nothing set. Use the model's own.")
        return _Method(edited, found) if inspect.ismethod(found) else found

    def __repr__(self) -> str:
        return repr(self.forward)


class _Method:
    """One of the model's. Only one that is given tensors can be recorded as a whole."""

    def __init__(self, edited: Edited, method: Callable[..., Any]) -> None:
        self._edited, self._method = edited, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_whole = self._method.__name__ != "generate" and leaves([args, kwargs])
        return (self._edited.run if is_whole else self._edited.in_steps)(
            self._method, *args, **kwargs
        )


class _InSteps(ChangingRun):
    """Each call of the model, or of its encoder, is a step. Like steps have their heads alike."""

    def __init__(
        self,
        paths: Mapping[nn.Module, str],
        edits: Sequence[Edit],
        settings: Sequence[Setting],
        root: nn.Module,
    ) -> None:
        super().__init__(paths, [(e.parts, own) for e, own in zip(edits, settings, strict=True)])
        self._settings, self._root = settings, root
        self._indexed = [part for edit in edits for part in edit.parts if part.is_indexed]
        self._places: dict[Hashable, Located] = {}

    def at_outermost(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.check_heads()
        self.start_again()
        for setting in self._settings:
            setting.start_again()
        if self._indexed:
            # A mask grows with each token, though the step stays the same.
            given = [args, [item for key, item in kwargs.items() if not key.endswith("mask")]]
            step = module, *(tensor.shape for tensor in leaves(given))
            if step not in self._places:
                called = Called(module, args, kwargs, self._root)
                self._places[step] = located(called, self._paths, self._indexed)
            self.located = self._places[step]


def _form_of(called: Called) -> Hashable | None:
    """None if an argument may hold more than shows, as a cache does."""
    with pytorch.without_modes():
        given = leaves_by_key((called.args, called.kwargs))[0]
        forms = tuple((key, form_of(leaf)) for key, leaf in given.items())
    is_plain = all(form is not None for _, form in forms)
    return (getattr(called.function, "__name__", ""), forms) if is_plain else None


def _named_module(model: nn.Module) -> nn.Module:
    """The one that the layers are named after."""
    return model.wrapped if isinstance(model, Wrapper) else model
