"""One recorded call of a model, before its rows are chosen."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from knowmat.api.matrix import KnowledgeMatrix, lazy_matrix
from knowmat.contract.backends import check_backend
from knowmat.core.arguments import check_input, check_single, whole
from knowmat.core.classes import Classes, Names
from knowmat.core.given import Given, Inputs, Key, Part, is_one_real_tensor
from knowmat.core.lengths import check_lengths
from knowmat.core.outputs import Model, Position
from knowmat.core.records import About, Columns, Origin, Readout
from knowmat.trace.freeze import Trace, trace
from knowmat.trace.joined import trace_given


@dataclass(frozen=True, eq=False)
class Recording:
    """A trace, the input that its matrix will have, and what is known of both."""

    trace: Trace
    x: Tensor
    rule: str
    about: About

    def matrix(
        self,
        classes: Classes | str | None,
        names: Names = (),
        backend: str = "auto",
        max_memory: int | None = None,
        repeats: int = 1,
    ) -> KnowledgeMatrix:
        """`repeats` is as in `Traced`."""
        options = self.rule, backend, max_memory
        return lazy_matrix(self.trace, self.x, classes, *options, names, self.about, repeats)


def recorded(
    model: Model,
    x: Inputs,
    rule: str = "chord",
    hold: Iterable[Key] = (),
    at: Position | None = None,
    backend: str = "auto",
) -> Recording:
    """The arguments are those of `matrix`."""
    if at is not None:
        places = [whole(place, "at", None) for place in (at if isinstance(at, tuple) else [at])]
        at = tuple(places) if isinstance(at, tuple) else places[0]
    if is_one_real_tensor(x):
        x = check_input(x, single=True)
    elif isinstance(x, Tensor):
        check_single(x)
    parts: list[Part] = []
    if isinstance(x, Tensor) and x.is_floating_point() and at is None and not hold:
        check_backend(backend, x)
        frozen, numbers = trace(model, x, rule), x
    else:
        check_lengths(model, x)
        frozen, parts = trace_given(model, Given(x, hold), rule, at)
        numbers = frozen.x
        check_backend(backend, numbers)
    about = About(Columns(tuple(parts)), readout=Readout(at), origin=Origin(name_of(model)))
    return Recording(frozen, numbers, rule, about)


def name_of(model: Model) -> str:
    name = "" if isinstance(model, nn.Module) else getattr(model, "__name__", "")
    return name or type(model).__name__
