"""`patching`: activation patching, estimated for every unit from two passes and one pull."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from knowmat.api.recording import recorded
from knowmat.contract.traced import Traced
from knowmat.core.arguments import check_options
from knowmat.core.baseline import check_unchanged
from knowmat.core.class_names import class_names_of
from knowmat.core.classes import Classes, Outputs, choose
from knowmat.core.errors import Inexact, InvalidInput, UnsupportedOperation, warn
from knowmat.core.given import Given, Inputs, Key, is_batch, samples_of
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.memory import allocate
from knowmat.core.outputs import Model, Position
from knowmat.inside.layers import LayerReader
from knowmat.inside.sweep import all_rows
from knowmat.trace.replay.jobs import as_job

_WAYS_OUT = "Pass fewer samples, classes or layers."


@leaves_as_found
def patching(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    *layers: str,
    classes: Classes | str | None = None,
    rule: str | None = None,
    hold: Sequence[Key] = (),
    at: Position | None = None,
) -> dict[str, Tensor]:
    """How the outputs at `corrupt` would change if a unit took the value that it has at `clean`.

    The estimate is linear: the unit's change, times its slope. So the estimate for several units
    of one layer is the sum of theirs. The secant rule's slopes lie between the two inputs. The
    others' are at `corrupt`, but with attention the hybrid rule takes their mean over both.

    Args:
        model: what `matrix` takes.
        clean: the input that the values come from, or a batch of them.
        corrupt: the input that they are put into, or a batch. A single input serves for all.
        layers: names, as in `KnowledgeMatrix.through`.
        classes: output indices, or "top5" and the like at `corrupt`. By default all.
        rule: as in `matrix`. By default "secant", or else "hybrid", with a warning, for two inputs
            that have other masks or take other branches.
        hold: the inputs to take as constants.
        at: a position of the output, as in `matrix`.

    Returns:
        {name: (C, *shape of the layer's output)}. For a batch, axis 1 has the samples, in place of
        the layer's own first axis if that is 1 long for one sample.
    """
    if not layers:
        raise InvalidInput("Name at least one layer to patch, as in 'layer3' or 'blocks.*'.")
    check_options(model, classes, rule or "secant", None)
    donors, patched = (samples_of(x) if is_batch(x) else [x] for x in (clean, corrupt))
    count = max(len(donors), len(patched))
    options = layers, classes, rule, hold, at
    if count == 1:
        return _for_one_pair(model, *options, clean, corrupt)
    if min(len(donors), len(patched)) not in (1, count):
        raise InvalidInput(
            f"clean has {len(donors)} samples and corrupt has {len(patched)}. Pass equally many, "
            "or a single one of either."
        )
    pairs = [(donors[n % len(donors)], patched[n % len(patched)]) for n in range(count)]

    def each(model: Model) -> dict[str, Tensor]:
        return _stacked((_for_one_pair(model, *options, *pair) for pair in pairs), count)

    return as_job(each, model, count, are_alike=at is None)


def _stacked(pairs: Iterable[dict[str, Tensor]], count: int) -> dict[str, Tensor]:
    results: dict[str, Tensor] = {}
    for number, found in enumerate(pairs):
        found = {name: e[:, 0] if e.shape[1:2] == (1,) else e for name, e in found.items()}
        shapes = {name: (len(e), count, *e.shape[1:]) for name, e in found.items()}
        results = results or {n: allocate(shapes[n], found[n], _WAYS_OUT).zero_() for n in found}
        if shapes != {name: effects.shape for name, effects in results.items()}:
            raise InvalidInput(
                f"Sample {number} passes through other layers or shapes than sample 0, so their "
                "effects do not stack. Patch one pair at a time."
            )
        for name, effects in found.items():
            results[name][:, number] = effects
    return results


def _by_secant(
    model: Model,
    layers: Sequence[str],
    classes: Classes | str | None,
    hold: Sequence[Key],
    at: Position | None,
    clean: Inputs,
    corrupt: Inputs,
) -> dict[str, Tensor]:
    """Each unit's share of the whole change from `corrupt` to `clean`."""
    ours, theirs = Given(clean, hold), Given(corrupt, hold)
    if _layout(ours) != _layout(theirs):
        raise InvalidInput("The two inputs must have the same arguments, in the same shapes.")
    for key in ours.held:  # A baseline's own would be passed over.
        check_unchanged(key, theirs.leaves[key], ours.leaves[key])
    recording = recorded(model, clean, "secant", hold, at, baseline=corrupt)
    start, names = recording.trace.start, class_names_of(model, classes)
    assert start is not None
    chosen = choose(classes, start.numel(), start.flatten(), Outputs.of(start, names))
    return recording.matrix(chosen).through(*layers)


def _layout(given: Given) -> dict[Key, object]:
    return {key: getattr(leaf, "shape", None) for key, leaf in given.leaves.items()}


def _for_one_pair(
    model: Model,
    layers: Sequence[str],
    classes: Classes | str | None,
    rule: str | None,
    hold: Sequence[Key],
    at: Position | None,
    clean: Inputs,
    corrupt: Inputs,
) -> dict[str, Tensor]:
    if rule in (None, "secant"):
        try:
            return _by_secant(model, layers, classes, hold, at, clean, corrupt)
        except (InvalidInput, UnsupportedOperation, Inexact) as error:
            if rule is not None:
                raise
            found = _for_one_pair(model, layers, classes, "hybrid", hold, at, clean, corrupt)
            warn(f'This pair takes rule="hybrid", since the secant rule refuses it. {error}')
            return found
    assert rule is not None
    at_corrupt = recorded(model, corrupt, rule, hold, at).trace
    output = at_corrupt.output
    outputs = Outputs.of(output, class_names_of(model, classes))
    chosen = choose(classes, output.numel(), output.flatten(), outputs)
    slopes = LayerReader(Traced(at_corrupt, chosen, "auto", None), len(chosen), layers)
    patched, sites, results = slopes.traced, slopes.sites, slopes.found
    # A head that ignores a token at one input has no slope there, whatever it does at the other.
    both_ends = rule.endswith("hybrid") and bool(at_corrupt.layers.attentions)
    at_clean = recorded(model, clean, rule, hold, at).trace
    rows = choose(chosen if both_ends else [0], at_clean.output.numel())
    donor_slopes = LayerReader(Traced(at_clean, rows, "auto", None), len(rows), layers)
    donor, donor_sites = donor_slopes.traced, donor_slopes.sites
    for name, site in sites.items():
        other = donor_sites.get(name)
        if other is None or other.shape != site.shape or bool(other.vertex) != bool(site.vertex):
            raise InvalidInput(
                f"The two inputs do not pass through {name} alike. They must have one shape, as "
                "texts of equally many tokens do, and take the same branches of the model."
            )
    used = {name: site.vertex for name, site in sites.items() if site.vertex is not None}
    theirs = {name: donor_sites[name].vertex or 0 for name in used}
    with patched.computing():
        given = donor.contributions.sweep(
            all_rows(donor), set(theirs.values()), None, donor_slopes.units
        )
        own = patched.contributions.sweep(all_rows(patched), set(used.values()), None, slopes.units)
        for name, vertex in used.items():
            value = donor_sites[name].taken_from(given[theirs[name]][None])
            change = value - sites[name].taken_from(own[vertex][None])
            if both_ends:
                results[name].lerp_(donor_slopes.found[name], 0.5)
            results[name] *= change
    return results
