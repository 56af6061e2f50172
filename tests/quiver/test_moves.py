import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from knowmat.quiver import View


@st.composite
def views(draw):
    """A tensor in any memory order, and a chain of view operations on it."""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    order = tuple(draw(st.permutations(range(len(shape)))))
    inverse = sorted(range(len(order)), key=order.__getitem__)
    labels = torch.arange(math.prod(shape)).view(shape)
    view = labels.permute(order).contiguous().permute(inverse)
    for _ in range(draw(st.integers(0, 4))):
        axis = draw(st.integers(0, view.ndim - 1))
        size = view.shape[axis]
        number = draw(st.integers(1, size))
        view = draw(
            st.sampled_from(
                [
                    view.transpose(0, axis),
                    view.narrow(axis, size - number, number),
                    view.unfold(axis, number, draw(st.integers(1, 3))),
                    view.unsqueeze(axis).expand(*view.shape[:axis], 2, *view.shape[axis:]),
                    view.view(-1) if view.is_contiguous() else view,
                ]
            )
        )
    return View(tuple(shape), tuple(view.shape), order, view.stride(), view.storage_offset()), view


@settings(max_examples=300)
@given(views())
def test_a_view_and_its_transpose_match_their_matrix(drawn):
    arrow, labels = drawn
    matrix = torch.eye(math.prod(arrow.source), dtype=torch.float64)[labels.flatten()]
    v, g = (torch.randn(3, *shape, dtype=torch.float64) for shape in (arrow.source, arrow.target))
    torch.testing.assert_close(arrow.push(v).flatten(1), v.flatten(1) @ matrix.T)
    torch.testing.assert_close(arrow.pull(g).flatten(1), g.flatten(1) @ matrix)
    torch.testing.assert_close(arrow.pull_onto(v.clone(), g), v + arrow.pull(g))
