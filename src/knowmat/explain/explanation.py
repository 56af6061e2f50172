"""From a matrix to the `Explanation` of some of its rows. Only those are read or computed."""

from collections.abc import Iterable, Sequence

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import TooLarge
from knowmat.core.given import Key
from knowmat.explain.outputs import baseline_of, output_name, outputs
from knowmat.inside.heatmap import DepthMaps
from knowmat.inside.source import Overview
from knowmat.report.inputs import Input, shown_inputs
from knowmat.report.record import Explanation, Output

_NO_ROOM = "The heat map needs more memory than there is to spare"


def explanation_of(
    matrix: KnowledgeMatrix,
    target: int,
    against: int | None = None,
    others: Iterable[int] = (),
    is_fresh: bool = False,
    inputs: list[Input] | None = None,
) -> Explanation:
    """All that there is to show, from one sweep.

    Args:
        is_fresh: as in `Traced.computing`.
        inputs: what the charts lie over, in place of the matrix's `shown_inputs`.
    """
    classes = list(dict.fromkeys([target, *others, *([] if against is None else [against])]))
    index, about = matrix.positions(classes), matrix.about
    found = matrix.inside.overview(index, is_fresh) if matrix.inside else Overview((), {})
    logits = matrix.logits[index]
    if found.slopes is None:
        rows = matrix.rows_at(index)
        columns, bias = rows[:, :-1], rows[:, -1]
    else:
        columns, bias = found.slopes * matrix.x, sum(found.biases.values(), 0 * logits)
    names = about.outputs.named()
    numbers = zip(classes, logits.tolist(), bias.tolist(), strict=True)
    base = baseline_of(matrix)
    own = [Output(i, output_name(i, names.get(i)), y, b, baseline=base) for i, y, b in numbers]
    explained = own if about.readout.answer is not None else own[:1]
    if against is not None:
        explained = [own[0].less(own[classes.index(against)])]
    top = matrix.classes[int(matrix.logits.argmax())]
    return Explanation(
        about=about,
        rule=matrix.rule,
        residual=matrix.residual,
        inputs=inputs or shown_inputs(matrix),
        outputs=own,
        explained=explained,
        columns=columns,
        maps=_by_key(matrix, found.maps),
        why_no_maps=_why_not_saved(matrix),
        biases=found.biases,
        ranking=found.ranking,
        top_class=output_name(top, names.get(top)) if len(matrix.classes) > 1 else "",
    )


def inputs_explained(
    matrix: KnowledgeMatrix, chosen: list[Output], inputs: list[Input], heat: bool
) -> Explanation:
    """The least that charts of `inputs` need: heat maps if wanted, and rows only for the rest."""
    wanted = [*(output.index for output in chosen), chosen[0].against]
    classes = [index for index in dict.fromkeys(wanted) if index is not None]
    index, maps = matrix.positions(classes), _by_key(matrix, ())
    why_no_maps = _why_not_saved(matrix) if heat else ""
    if heat and matrix.inside and any(input.key is not None for input in inputs):
        try:
            maps = _by_key(matrix, matrix.inside.maps(index))
        except TooLarge:
            why_no_maps = _NO_ROOM
    needs_rows = not all(input.has_heat_map(maps) for input in inputs)
    columns = matrix.rows_at(index)[:, :-1] if needs_rows else None
    own, facts = outputs(matrix, classes), (matrix.about, matrix.rule, matrix.residual)
    return Explanation(*facts, inputs, own, chosen, columns, maps, why_no_maps)


def _by_key(matrix: KnowledgeMatrix, maps: Sequence[DepthMaps]) -> dict[Key | None, DepthMaps]:
    parts = matrix.about.columns.mapped(matrix.input.shape)
    return {part.key: own for part, own in zip(parts, maps, strict=False)}


def _why_not_saved(matrix: KnowledgeMatrix) -> str:
    if matrix.inside or matrix.input.ndim <= 2:
        return ""
    return "For the heat map, save with inside=True or compute with --inside"
