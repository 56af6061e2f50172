"""What `intervene` returns."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.causal.editing.locating import Called, located, outermost_modules
from knowmat.causal.editing.running import Change, ChangingRun, Located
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

_FORMS_KEPT = 256


class Edited:
    """A function that runs a model with some parts set. The model itself stays as it is."""

    def __init__(
        self, model: Model, parts: Sequence[PartName], value: Tensor, where: Tensor | None
    ) -> None:
        self.model, self._parts, self._where = model, parts, where
        self._values: Tensor | dict[Key, Tensor] = value
        self._indexed = [part for part in parts if part.is_indexed]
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
        """Each part gets its mean over these inputs."""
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
            means.start_run(None if padding is None else padding.real)
            with torch.no_grad():
                self._changed(Called(self.model, *given.arguments({})), means.add)
        self._values = means.found()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the model, or one of its methods."""
        setting = Setting(self._values, self._where, grows=False)
        return self._changed(Called(function, args, kwargs), setting)

    @leaves_as_found
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own `generate`, with the parts set at each step."""
        model: Any = self.model
        setting = Setting(self._values, self._where, grows=True)
        run = _Writing(self._paths or {}, self._parts, setting, _named_module(model))
        return self._finished(run, partial(model.generate, *args, **kwargs))

    @leaves_as_found
    def _changed(self, called: Called, change: Change) -> Any:
        if self._paths is None:
            self._paths = module_paths(outermost_modules(called))
        run = ChangingRun(self._paths, self._parts, change)
        if self._indexed:
            run.located = self._located(called, self._paths)
            run.met |= run.located.named
        return self._finished(run, partial(called.function, *called.args, **called.kwargs))

    def _finished(self, run: ChangingRun, work: Callable[[], Any]) -> Any:
        with pytorch.eager():
            output = run.of(work)
        for part in self._parts:
            if part not in run.met:
                raise no_such_layer(part.layer, list(run.layers))
        return output

    def _located(self, called: Called, paths: Mapping[nn.Module, str]) -> Located:
        """Inputs of one form have their heads in the same places."""
        with pytorch.without_modes():
            leaves = leaves_by_key((called.args, called.kwargs))[0]
            forms = tuple((key, form_of(leaf)) for key, leaf in leaves.items())
        key = getattr(called.function, "__name__", ""), forms
        if (found := self._places.get(key)) is None:
            found = located(called, paths, self._indexed)
            if len(self._places) < _FORMS_KEPT and all(form is not None for _, form in forms):
                self._places[key] = found
        return found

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
        if name == "generate":
            return edited.generate
        return _Method(edited, found) if inspect.ismethod(found) else found

    def __repr__(self) -> str:
        return repr(self.forward)


class _Method:
    """One of the model's. Those that call no layer, such as `get_input_embeddings`, just run."""

    def __init__(self, edited: Edited, method: Callable[..., Any]) -> None:
        self._edited, self._method = edited, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, Tensor) for leaf in leaves_by_key((args, kwargs))[0].values()):
            return self._edited.run(self._method, *args, **kwargs)
        return self._method(*args, **kwargs)


class _Writing(ChangingRun):
    """Each call of the model, or of its encoder, is a step. The first shows where the heads are."""

    def __init__(
        self,
        paths: Mapping[nn.Module, str],
        parts: Sequence[PartName],
        setting: Setting,
        root: nn.Module,
    ) -> None:
        super().__init__(paths, parts, setting)
        self._setting, self._root = setting, root
        self._indexed = [part for part in parts if part.is_indexed]
        self._places: dict[nn.Module, Located] = {}

    def at_outermost(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.start_again()
        self._setting.start_again()
        if self._indexed and module not in self._places:
            called = Called(module, args, kwargs, self._root)
            self._places[module] = located(called, self._paths, self._indexed)
        self.located = self._places.get(module, self.located)
        self.met |= self.located.named


def _named_module(model: nn.Module) -> nn.Module:
    """The one that the layers are named after."""
    return model.wrapped if isinstance(model, Wrapper) else model
