import base64

import torch
from torch import nn

import knowmat as km


def test_a_notebook_cell_computes_three_rows_only(monkeypatch):
    matrix = km.matrix(nn.Sequential(nn.Flatten(), nn.Linear(48, 500)), torch.rand(1, 3, 4, 4))
    asked, slope = [], matrix.slope
    rows = slope.rows
    monkeypatch.setattr(slope, "rows", lambda index, *a: asked.extend(index) or rows(index, *a))
    html = matrix._repr_html_()
    assert asked == list(matrix.logits.topk(3).indices)
    assert base64.b64encode(matrix.plot()._repr_png_()).decode() in html
    assert "<script" not in html
    assert "500 × 49" in html


def test_a_notebook_cell_shows_the_logits_when_rows_cannot_be_had(monkeypatch):
    def damaged(*_):
        raise km.StoreError("The file is damaged.")

    matrix = km.matrix(nn.Identity(), torch.tensor([1.5]))
    monkeypatch.setattr(matrix.slope, "rows", damaged)
    assert "1.50 = 1.50 input" in matrix._repr_html_()
    assert "The file is damaged." in matrix._repr_html_()
