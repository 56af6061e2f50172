"""From a matrix to the `Explanation` of some of its rows, in one sweep."""

from collections.abc import Iterable

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.slope import Held
from knowmat.core.given import Key, main_parts
from knowmat.inside.heatmap import DepthMaps
from knowmat.inside.source import Overview
from knowmat.report.record import Explanation


def explanation_of(
    matrix: KnowledgeMatrix,
    target: int,
    against: int | None = None,
    others: Iterable[int] = (),
    is_fresh: bool = False,
) -> Explanation:
    """Reads or computes only the rows named here. `is_fresh` is as in `Traced.computing`."""
    classes = list(dict.fromkeys([target, *others, *([] if against is None else [against])]))
    index = matrix.positions(classes)
    found = matrix.inside.overview(index, is_fresh) if matrix.inside else Overview((), {})
    logits = matrix.logits[index]
    if found.slopes is None:
        rows = matrix.rows_at(index, effective=True)
        slopes, bias = rows[:, :-1], rows[:, -1]
    else:
        slopes, bias = found.slopes, sum(found.biases.values(), 0 * logits)
    held = matrix.replaced(
        slope=Held(slopes, matrix.residual), logits=logits, bias=bias, classes=classes, inside=None
    )
    inputs = main_parts(matrix.about.columns.given(matrix.input.shape))
    maps: dict[Key | None, DepthMaps] = {
        part.key: own for part, own in zip(inputs, found.maps, strict=False)
    }
    top_class = matrix.classes[int(matrix.logits.argmax())]
    return Explanation(held, against, maps, found.biases, found.ranking, top_class)
