"""One recorded call of a model, before its rows are chosen."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn

from knowmat.api.background import Background
from knowmat.api.batch import Batch, fill_batch
from knowmat.api.matrix import KnowledgeMatrix, lazy_matrix
from knowmat.contract.backends import check_backend
from knowmat.core.arguments import check_input, check_single, whole
from knowmat.core.baseline import (
    Baseline,
    GivenBaselines,
    as_kept,
    at_member,
    in_words,
    is_number,
    rule_with,
    stacked,
)
from knowmat.core.classes import Classes, Names
from knowmat.core.given import Given, Inputs, Key, Part, is_one_real_tensor, main_parts
from knowmat.core.lengths import check_lengths
from knowmat.core.outputs import Model, Position, model_behind
from knowmat.core.records import About, Columns, Origin, Readout
from knowmat.trace.baseline import Start
from knowmat.trace.replay.replayer import traced, traced_given
from knowmat.trace.result import Trace


@dataclass(frozen=True, eq=False)
class Recording:
    """A trace, the input that its matrix will have, and what is known of both.

    Attributes:
        baseline: as in `KnowledgeMatrix`. For a `background`, the trace is from its first input.
    """

    trace: Trace
    x: Tensor
    rule: str
    about: About
    baseline: Tensor | None = None
    background: Background | None = None

    def matrix(
        self,
        classes: Classes | str | None,
        names: Names = (),
        backend: str = "auto",
        max_memory: int | None = None,
        repeats: int = 1,
    ) -> KnowledgeMatrix:
        """`repeats` is as in `Traced`."""
        options = self.rule, backend, max_memory, names, self.about, repeats
        return lazy_matrix(self.trace, self.x, classes, *options, self.baseline, self.background)


def recorded(
    model: Model,
    x: Inputs,
    rule: str = "chord",
    hold: Iterable[Key] = (),
    at: Position | None = None,
    backend: str = "auto",
    baseline: Baseline = None,
) -> Recording:
    """The arguments are those of `matrix`."""
    rule = rule_with(rule, baseline)
    if at is not None:
        places = [whole(place, "at", None) for place in (at if isinstance(at, tuple) else [at])]
        at = tuple(places) if isinstance(at, tuple) else places[0]
    if is_one_real_tensor(x):
        x = check_input(x, single=True)
    elif isinstance(x, Tensor):
        check_single(x)
    if isinstance(x, Tensor) and x.is_floating_point() and at is None and not hold:
        check_backend(backend, x)
        if baseline is None:
            found = Recording(traced(model, x, rule), x, rule, About())
        else:
            found = _from_baseline(model, x, baseline)
    else:
        check_lengths(model_behind(model), x)
        if baseline is None:
            frozen, parts = traced_given(model, Given(x, hold), rule, at)
            found = Recording(frozen, frozen.x, rule, About(Columns(tuple(parts))))
        else:
            found = _from_baselines_of_several(model, Given(x, hold), at, baseline)
        check_backend(backend, found.x)
    return replace(
        found, about=found.about | About(readout=Readout(at), origin=Origin(name_of(model)))
    )


def _from_baseline(model: Model, x: Tensor, baseline: Baseline) -> Recording:
    stack, x = stacked(baseline, x), x.detach().clone()

    def from_member(number: int) -> Trace:
        with at_member(number, len(stack)):
            return traced(model, x, "secant", start=Start(model, stack[number]))

    def together(classes: list[int], backend: str, max_memory: int | None) -> Batch:
        starts = stack[None, :, 0]
        return fill_batch(model, x, classes, "secant", backend, max_memory, True, starts=starts)

    background = Background(
        lambda: map(from_member, range(1, len(stack))), together if x.ndim > 1 else None
    )
    about = About(readout=Readout(baseline=in_words(baseline, len(stack))))
    kept = as_kept(stack, x).clone()
    return Recording(
        from_member(0), x, "secant", about, kept, background if len(stack) > 1 else None
    )


def _from_baselines_of_several(
    model: Model, given: Given, at: Position | None, baseline: Baseline
) -> Recording:
    main = main_parts(given.parts())
    if is_number(baseline) and len(main) > 1 and any(part.ids is not None for part in main):
        # A number is not for integers that have no columns, and only a pass shows which those are.
        with warnings.catch_warnings(action="ignore"):
            traced_given(model, given, "tangent", at)
    each = GivenBaselines.of(baseline, given)
    changed = [key for key, stack in each.stacks.items() if (stack != given.tensors[key]).any()]

    def from_member(number: int) -> tuple[Trace, list[Part]]:
        with at_member(number, len(each)):
            return traced_given(model, given, "secant", at, each[number], changed)

    def others() -> Iterator[Trace]:
        return (from_member(number)[0] for number in range(1, len(each)))

    frozen, parts = from_member(0)
    assert frozen.ends is not None
    x = frozen.ends[0].to(frozen.x)
    about = About(Columns(tuple(parts)), readout=Readout(baseline=in_words(baseline, len(each))))
    background = Background(others) if len(each) > 1 else None
    return Recording(frozen, x, "secant", about, as_kept(each.joined(x), x), background)


def name_of(model: Model) -> str:
    model = model_behind(model)
    name = "" if isinstance(model, nn.Module) else getattr(model, "__name__", "")
    return name or type(model).__name__
