"""The branches that join a model's main stream, such as an MLP or a residual block."""

from collections import Counter
from collections.abc import Collection, Mapping

from torch import nn

from knowmat.causal.circuits.steps import Steps
from knowmat.trace.layers import Layers, numbered
from knowmat.trace.modules import ModuleCall
from knowmat.trace.tape import Tape, Value


def branches(
    tape: Tape, steps: Steps, layers: Layers, heads: Collection[Value]
) -> dict[str, Value]:
    """By name, the summands that pass through weights of their own and hold none of `heads`.

    Where both summands do, one with a single layer is a shortcut. Such sums inside a branch, as
    LoRA makes, are no joins.
    """
    readers = steps.readers()
    inside: set[Value] = set()
    found: list[tuple[Value, set[Value]]] = []
    outputs = {mark.value for mark in tape.marks if not mark.is_input}
    opened: set[Value] = set()  # Sums of branches, which join the stream together.
    for value in reversed(steps):
        if not _is_sum(steps, value):
            continue
        summands = steps[value].sources
        own = [
            steps.private_to([s], readers) if _is_single(s, steps, readers) else set()
            for s in summands
        ]
        depths = [_depth(steps, s, region) for s, region in zip(summands, own, strict=True)]
        for summand, region, depth, other in zip(summands, own, depths, depths[::-1], strict=True):
            is_deep = value in opened or (depth > 1 and value not in inside)
            if not depth or (other and not is_deep):
                continue
            if _is_sum(steps, summand) and summand not in outputs:
                opened.add(summand)
                continue
            found.append((summand, region))
            inside |= region
    kept = [(value, region) for value, region in found[::-1] if region.isdisjoint(heads)]
    names = numbered(_name(value, region, tape, steps, layers) for value, region in kept)
    return dict(zip(names, (value for value, _ in kept), strict=True))


def _is_sum(steps: Steps, value: Value) -> bool:
    """Of two tensors of one shape. The steps of a recurrent layer do not count."""
    call = steps[value].call
    if call.name not in ("add", "sub") or [s.shape for s in call.varying] != [value.shape] * 2:
        return False
    module = call.place and call.place.call and call.place.call.module
    return not isinstance(module, nn.RNNBase | nn.RNNCellBase)


def _is_single(value: Value, steps: Steps, readers: Mapping[Value, list[Value]]) -> bool:
    return value in steps and len(readers[value]) == 1


def _depth(steps: Steps, end: Value, region: set[Value]) -> int:
    """The fewest weight layers on a way through the region."""
    depths: dict[Value, int] = {}
    for value in steps.in_order(region):
        fewest = min((depths.get(source, 0) for source in steps[value].sources), default=0)
        depths[value] = fewest + steps[value].has_weights
    return depths.get(end, 0)


def _name(end: Value, region: set[Value], tape: Tape, steps: Steps, layers: Layers) -> str:
    """The layer whose output all of the branch passes, and that holds the most of its weights."""
    weights: Counter[ModuleCall] = Counter()
    for step in (steps[value] for value in region if steps[value].has_weights):
        call = step.call.place.call if step.call.place else None
        while call is not None:
            weights[call] += 1
            call = call.parent
    last, waiting = set(), {end}
    for value in reversed(steps.in_order(region)):
        if waiting == {value}:
            last.add(value)
        if steps[value].has_weights:
            break
        waiting = (waiting - {value}).union(steps[value].sources)
    calls = [mark.call for mark in tape.marks if not mark.is_input and mark.value in last]
    if calls and (name := layers.name_of(max(calls, key=weights.__getitem__))):
        return name
    place = steps[value].call.place
    return f"{layers.name_of(place.call if place else None)} (branch)".lstrip()
