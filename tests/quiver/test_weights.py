import pytest
import torch
from torch.testing import assert_close

from knowmat.quiver import MatMul, weights


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("layout", ["by rows", "by columns", "strided"])
@torch.no_grad()
def test_a_half_precision_weight_is_widened_in_parts(layout, left, monkeypatch):
    monkeypatch.setattr(weights, "_WIDENED_AT_ONCE", 40)
    stored = torch.randn(22, 22).bfloat16()
    weight = {
        "by rows": stored[:11, :7].contiguous(),
        "by columns": stored[:7, :11].contiguous().T,
        "strided": stored[::2, :21:3],
    }[layout]
    wide = weight.double()
    arrow = MatMul(*(((7, 3), (11, 3)) if left else ((3, 11), (3, 7))), weight, left)
    v, g = torch.randn(2, *arrow.source).double(), torch.randn(2, *arrow.target).double()
    assert_close(arrow.push(v), wide @ v if left else v @ wide)
    assert_close(arrow.pull(g), wide.T @ g if left else g @ wide.T)
