"""Finds heads and units in a run of the model, by recording one that is just like it.

Only the graph tells which numbers of a product are which head. So the names, and the heads, are
those of `KnowledgeMatrix.heads`.
"""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from knowmat.causal.editing.running import HEAD_COUNT, Located, Pick, Run, Spot
from knowmat.causal.parts import PartName, indexed_by, unit_axis
from knowmat.core import pytorch
from knowmat.core.errors import InvalidInput, UnsupportedOperation
from knowmat.core.given import Given
from knowmat.core.outputs import Wrapper, logits_of
from knowmat.inside.heads import head_maps
from knowmat.trace import rules
from knowmat.trace.attention import MATRIX_PRODUCTS, attentions
from knowmat.trace.freeze import Freezer
from knowmat.trace.joined import trace_given
from knowmat.trace.marks import first_tensor
from knowmat.trace.modules import Watch, call_model, unwatched
from knowmat.trace.record import record
from knowmat.trace.result import Trace
from knowmat.trace.tape import Call, Tape, Value

_RULE = "tangent"  # It leaves no layer out of the quiver.


@dataclass(frozen=True, eq=False)
class Called:
    """A call of the model, or of a part of `root`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    root: nn.Module | None = None


def located(called: Called, paths: Mapping[nn.Module, str], parts: Sequence[PartName]) -> Located:
    """Where these parts will be in the call. It does not run that call, or change its arguments."""
    survey = _Survey(called, paths, parts)

    def work() -> None:
        with warnings.catch_warnings(action="ignore"):
            given = Given((called.args, called.kwargs))
            trace_given(survey.function, given, _RULE, None, tracer=survey.trace)

    unwatched(work)
    return survey.found


def outermost_modules(called: Called) -> list[nn.Module]:
    """Those that a function calls, which their layers are named after."""
    roots = _Roots()

    def work() -> None:
        watch, (args, kwargs) = Watch(roots, hooks=False), _copied((called.args, called.kwargs))
        try:
            watch.start()
            with torch.no_grad():
                call_model(called.function, *args, **kwargs)
        finally:
            watch.stop()

    unwatched(work)
    return roots.found


class _Roots:
    def __init__(self) -> None:
        self.found: list[nn.Module] = []

    def entering(self, call: Any, arguments: Any) -> None:
        self.found.append(call.root)

    def leaving(self, call: Any, output: Any) -> Any:
        return output


@dataclass(frozen=True, eq=False)
class _Made:
    """The function call that made a product: its result, or else the number of its hidden heads."""

    spot: Spot
    result: Value | int


class _NotingRun(Run):
    def __init__(self, paths: Mapping[nn.Module, str], made: dict[Call, _Made]) -> None:
        super().__init__(paths)
        self._made, self._recorder = made, pytorch.innermost_mode()

    def function_call(self, spot: Spot, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        calls = self._recorder.calls
        first, result = len(calls), func(*args, **kwargs)
        products = [c for c in calls[first:] if c.stays_fused or c.name in MATRIX_PRODUCTS]
        if products and func is F.multi_head_attention_forward:
            self._made |= dict.fromkeys(products, _Made(spot, args[HEAD_COUNT]))
        elif products and isinstance(result, Tensor):
            with pytorch.without_modes():
                value = self._recorder.memory.read(result, hold=False)
            self._made |= dict.fromkeys(products, _Made(spot, value))
        return result


class _Within(Wrapper):
    """Calls a part of `wrapped`, whose layers then have the names that they have there."""

    def __init__(self, wrapped: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.wrapped, self._function = wrapped, function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


class _Survey:
    def __init__(
        self, called: Called, paths: Mapping[nn.Module, str], parts: Sequence[PartName]
    ) -> None:
        self._called, self._paths, self._parts = called, paths, parts
        self._made: dict[Call, _Made] = {}
        self._layers: list[str] = []
        self.function = self._run if called.root is None else _Within(called.root, self._run)
        self.found = Located()

    def _run(self, args: Any, kwargs: Any) -> Tensor | None:
        args, kwargs = _copied((args, kwargs))
        run = _NotingRun(self._paths, self._made)
        output = run.of(partial(self._called.function, *args, **kwargs))
        self._layers = list(run.layers)
        with suppress(InvalidInput):
            return logits_of(output)
        return first_tensor(output)

    def trace(self, model: Any, x: Tensor, rule: str, start: None) -> Trace:
        tape = record(model, x, rule=rule)
        frozen = Freezer(tape, rule, x).frozen(x.detach().clone(), record)  # type: ignore[arg-type]
        self.found = self._located(tape, frozen)
        tape.release()
        self._made.clear()
        return frozen

    def _located(self, tape: Tape, frozen: Trace) -> Located:
        found, layers = Located(), frozen.layers
        maps = head_maps(frozen.quiver, layers, frozen.x.device)
        products = [a.product for a in attentions(tape.calls, rules.roles(tape.calls))]
        by_vertex = dict(zip((h.vertex for h in layers.attentions), products, strict=True))
        heads: dict[str, set[int]] = {}
        sites = {name: site for name, site in layers.sites_by_name.items() if site.varying}
        found.layers.update(self._layers)
        for part in self._parts:
            of_heads, of_units = indexed_by(part, maps, sites)
            for name in of_heads:
                heads.setdefault(name, set()).update(part.among(maps[name].shape[0], name, "heads"))
                found.of_heads.add(part)
            found.axes.update({n: unit_axis(frozen.quiver, sites[n], n) for n in of_units})
        for name, numbers in heads.items():
            for vertex in maps[name].cells:
                spot, labels = self._labels(name, by_vertex[vertex], maps[name].heads(vertex))
                picks = (_pick(name, number, labels) for number in sorted(numbers))
                found.heads.setdefault(spot, []).extend(filter(None, picks))
        return found

    def _labels(self, name: str, product: Call, heads: Tensor) -> tuple[Spot, Tensor]:
        """The function whose result holds a product, and the head of each of its numbers."""
        made, out = self._made.get(product), product.outputs[0]
        if made is not None and isinstance(made.result, int):
            return made.spot, torch.arange(made.result).view(1, -1, 1, 1)
        if made is not None and isinstance(made.result, Value):
            labels = _carried(heads.reshape(out.shape), out, made.result)
            if labels is not None:
                return made.spot, labels
        raise _out_of_reach(name)


def _carried(labels: Tensor, start: Value, end: Value) -> Tensor | None:
    """The labels of the units of `start`, at a value that is a view or a copy of it."""
    if end is start:
        return labels
    call = end.call
    if call is None or len(call.varying) != 1:
        return None
    if (before := _carried(labels, start, call.varying[0])) is None:
        return None
    if call.frozen is None:
        return before if call.name in ("clone", "_to_copy") else None
    for arrow in call.frozen.terms[0][1]:
        before = arrow.push(before[None])[0]
    return before


def _pick(name: str, head: int, labels: Tensor) -> Pick | None:
    indices, axes, is_own = [], range(labels.ndim), labels == head
    if not is_own.any():
        return None
    for axis in axes:
        along = is_own.movedim(axis, 0).reshape(is_own.shape[axis], -1).any(1)
        if not along.all():
            indices.append((axis, along.nonzero()[:, 0]))
            is_own = is_own.index_select(*indices[-1])
    if not is_own.all():
        raise _out_of_reach(name)
    if not indices and is_own.ndim == 4 and is_own.shape[1] == 1:  # It is the only head.
        indices.append((1, torch.tensor([0])))
    return Pick(name, head, tuple(labels.shape), indices)


def _out_of_reach(name: str) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"The heads of {name!r} are in no tensor that Python sees, as in a scripted model. Use the "
        "module that it was made from, or set the input of its output projection with where=."
    )


def _copied(arguments: Any) -> Any:
    """A run would fill a cache among them."""

    def own(leaf: Any) -> Any:
        return leaf if isinstance(leaf, Tensor | nn.Module) else copy.deepcopy(leaf)

    return pytorch.map_only(object, own, arguments)
