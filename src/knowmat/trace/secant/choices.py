"""An operation that is affine but for a choice: a mask, an index or an id that can change."""

from torch import Tensor

from knowmat.quiver import Shape
from knowmat.trace.rules.base import applied, kept
from knowmat.trace.secant import gauges
from knowmat.trace.secant.gauges import Gauge
from knowmat.trace.secant.passes import FAR, Passes, bounded
from knowmat.trace.secant.tangents import mixed, pooled
from knowmat.trace.tape import Call, Term, Value

# Each entry of the choice stands for the entries of the output that it broadcasts to.
_BY_ENTRY = {"where", "masked_fill", "gather", "take"}
_BY_LINE = {"scatter", "scatter_add"}
_PUTS = {"index_put", "_index_put_impl", "_unsafe_index_put"}


def with_jump(call: Call, out: Value, passes: Passes) -> list[Term]:
    """It is a product of its values and its choices.

    So the values pass through the mean of both passes' maps. What the choices do to the mean
    values is a jump, which goes to those of their entries that made it.
    """

    def middle(value: Value) -> Tensor:
        at_x, at_b = passes.ends(value)
        return (at_x / 2 + at_b / 2).nan_to_num(0.0, FAR, -FAR)

    mean: list[Term] = []
    if call.varying:
        ours, theirs = (passes.tangent(call, out, at_b, biases=True) for at_b in (False, True))
        at_x, at_b = (
            applied(form.terms, middle, out.shape, passes.context)
            + (0 if form.bias is None else form.bias.to(passes.context.dtype))
            for form in (ours, theirs)
        )
        jump = bounded(at_x - at_b)
        mean = mixed(ours.terms, theirs.terms, passes.context.numbers(0.5), out)
    else:
        jump = passes.rise(out)
    own = {c: gauges.by_entry([value], value.shape, passes) for c, value in call.choices.items()}
    aligned = [_aligned(call, choice, gauge, out.shape) for choice, gauge in own.items()]
    terms = None
    if None not in aligned:
        terms = gauges.carrying(jump, [gauge for gauge in aligned if gauge], 0)
    return mean + (pooled(call, jump, list(own.values()), passes) if terms is None else terms)


def _aligned(call: Call, choice: Value, gauge: Gauge, out: Shape) -> Gauge | None:
    """The choice's gauge, laid out as the output's entries that it chooses. None if unknown."""
    name, shape = call.name, choice.shape
    if name in _BY_ENTRY or (name.startswith("nll_loss") and shape == out):
        return gauge
    if name == "embedding":
        return gauge.viewed((*shape, 1))
    if name == "index_select" and out:
        return gauge.viewed((*shape, *(1,) * (len(out) - 1 - call["dim"] % len(out))))
    if name.startswith("max_unpool"):
        return gauge.summed(range(len(shape) - int(name[-2]), len(shape)))
    if name in _BY_LINE and shape:
        axes = [call["dim"] % len(shape)]
        return gauge.summed(axes) if kept(shape, axes) == kept(out, axes) else None
    if name not in (*_PUTS, "index", "_unsafe_index"):
        return None
    places = [place for place, index in enumerate(call["indices"]) if index is not None]
    indices = [call["indices"][place] for place in places]
    if name in _PUTS:  # As in z[z < 0] = 0.
        is_mask = len(places) == 1 and not choice.tensor.dtype.is_signed
        return (
            gauge.viewed((*shape, *(1,) * (len(out) - places[0] - len(shape)))) if is_mask else None
        )
    if not all(index.tensor.dtype.is_signed for index in indices):
        return None
    # Indices with a gap between them move their axes to the front.
    first = places[0] if places[-1] - places[0] + 1 == len(places) else 0
    rank = max(len(index.shape) for index in indices)
    return gauge.viewed((*shape, *(1,) * (len(out) - first - rank)))
