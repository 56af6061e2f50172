"""From the frozen forms of a tape's values to a quiver, and to where the layers lie in it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from knowmat.core.errors import UnsupportedOperation
from knowmat.quiver import Edge, Identity, Quiver, Shape
from knowmat.quiver.biases import Biases, Factors
from knowmat.trace.attention import Attention
from knowmat.trace.layers import Heads, Layers, Site
from knowmat.trace.room import MemoryWatch
from knowmat.trace.rules import reads_values
from knowmat.trace.rules.base import LARGE, Context, varies
from knowmat.trace.tape import Call, Frozen, Mark, Place, Tape, Value

Forms = list[tuple[Call, Value, Frozen]]


def needed_forms(
    calls: Sequence[Call], output: Value, freeze: Callable[[Call, Value], Frozen]
) -> Forms:
    """The frozen form of each value that the output needs, in the order of the pass."""
    needed, forms = {output}, []
    pending, watch = list(calls), MemoryWatch(copies=8)
    while pending:
        call = pending.pop()
        for value in reversed(call.outputs):
            if value.varying and value in needed:
                if call.frozen is None and reads_values(call.name, call.args, varies):
                    watch.step(math.prod(value.shape) * value.dtype.itemsize, output.tensor.device)
                form = freeze(call, value)
                needed.update(source for source, _ in form.terms)
                forms.append((call, value, form))
                pending.extend(form.inner)
    return forms[::-1]


def reached_forms(forms: Forms, input: Value, output: Value) -> Forms:
    """Those that have a path from `input`, less their other terms. The output's always stays."""
    reached, found = {input}, []
    for call, value, form in forms:
        terms = [term for term in form.terms if term[0] in reached]
        if terms or value is output:
            reached.add(value)
            found.append((call, value, replace(form, terms=terms)))
    return found


def quiver_of(
    input: Value, output: Value, forms: Forms, context: Context, marks: Sequence[Mark] = ()
) -> tuple[Quiver, dict[Value, int], dict[int, Place]]:
    """The quiver, each value's vertex, and the place where each vertex was made."""
    shapes: list[Shape] = [input.shape]
    edges: list[Edge] = []
    biases: dict[int, Tensor | Factors] = {}
    vertices = {input: 0}
    places: dict[int, Place] = {}
    marked = {mark.value for mark in marks}
    readers = Counter(source for _, _, form in forms for source, _ in form.terms)
    shared: set[Value] = set()  # Copies at a vertex that is also read past them.
    place = None

    def new_vertex(shape: Shape) -> int:
        if place is not None:
            places[len(shapes)] = place
        shapes.append(shape)
        return len(shapes) - 1

    if not output.varying:
        biases[new_vertex(output.shape)] = context.numbers(output)
    for call, value, form in forms:
        place = call.place or place
        last_steps = []
        for source, path in form.terms:
            vertex = vertices[source]
            for arrow in path[:-1]:
                edges.append(Edge(vertex, len(shapes), arrow, call.place))
                vertex = new_vertex(arrow.target)
            last_steps.append((vertex, path[-1] if path else Identity(source.shape, source.shape)))
        if any(arrow.target != value.shape for _, arrow in last_steps):
            raise UnsupportedOperation(
                f"The rule for {call.place} gives shape {last_steps[0][1].target}, but the "
                f"operation returned {value.shape}. Make the rule return what the operation does."
            )
        has_bias = form.bias is not None or form.taken_off is not None
        copies = len(form.terms) == 1 and not form.terms[0][1] and not has_bias
        if copies:
            (original, _), (vertex, _) = form.terms[0], last_steps[0]
            if original in shared or readers[original] > 1:
                shared.add(value)
            # A module's copy needs a vertex of its own where others read the original.
            is_needed = value in marked and value in shared
            is_last = 0 < vertex == len(shapes) - 1
            if not is_needed and (value is not output or is_last):
                vertices[value] = vertex
                continue
            shared.discard(value)
        target = vertices[value] = new_vertex(value.shape)
        edges.extend(Edge(vertex, target, arrow, call.place) for vertex, arrow in last_steps)
        if form.taken_off is not None:
            biases[target] = form.taken_off
        elif form.bias is not None:
            biases[target] = _bias(call, form.bias.to(context.dtype))
    return Quiver(tuple(shapes), tuple(edges), Biases(biases)), vertices, places


def _bias(call: Call, bias: Tensor) -> Tensor:
    if call.name == "addmm" or "bias" in call.args:
        return bias
    if bias.numel() >= LARGE and bias.sum().isfinite():  # It is spared a copy.
        return bias
    # The output is finite. So outside a weight layer such a constant is a mask, or memory that was
    # never filled, and only ever meets a zero.
    return bias.nan_to_num(0.0, 0.0, 0.0)


def with_known(quiver: Quiver, vertices: dict[Value, int], held: dict[Value, Tensor]) -> Quiver:
    """The quiver, knowing the pass's numbers for some values, unless a mask made them infinite."""
    usable = (value for value in held if value in vertices and held[value].sum().isfinite())
    return replace(quiver, known={vertices[value]: held[value] for value in usable})


def layers_of(
    tape: Tape, found: list[Attention], vertices: dict[Value, int], places: dict[int, Place]
) -> Layers:
    sites = [
        Site(
            call=mark.call,
            is_input=mark.is_input,
            mark=number,
            shape=mark.shape,
            varying=mark.value is not None,
            vertex=None if mark.value is None else vertices.get(mark.value),
            view=mark.view,
            is_shared=mark.is_shared,
        )
        for number, mark in enumerate(tape.marks)
        if mark.call not in tape.hidden
    ]
    heads = [
        Heads(place.call, vertices.get(a.product.outputs[0]), a.layout, a.width_first, a.is_usual)
        for a in found
        if (place := a.product.place) is not None
    ]
    return Layers(sites, heads, places)
