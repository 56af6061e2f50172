import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import knowmat as km
from knowmat.api.matrix import slope_of
from knowmat.report.chart import matrix_chart
from knowmat.report.notebook import page_html
from tests.browser import browser, page  # noqa: F401

MARKUP = "</template><img src=x onerror=alert(1)> $a$ &amp;"


def corners(x):
    """Output 0 is the top left of an 8 × 8 image, and output 1 is minus its bottom right."""
    return torch.stack([x[:, :, :4, :4].sum((1, 2, 3)), -x[:, :, 4:, 4:].sum((1, 2, 3))], 1)


def colours(page):  # noqa: F811
    """The colour on the screen of the visible map's top left and bottom right."""
    shot = np.asarray(Image.open(io.BytesIO(page.locator(".map:visible").screenshot())), int)
    redness = [shot[at, at, 0] - shot[at, at, 2] for at in (20, -20)]
    return ["red" if r > 20 else "blue" if r < -20 else "grey" for r in redness]


def test_the_reader_switches_class_and_sample(page, tmp_path):  # noqa: F811
    x = torch.ones(1, 3, 8, 8)
    views = [
        (name, matrix_chart(km.matrix(corners, s * x), [0, 1])) for name, s in (("a", 1), ("b", -1))
    ]
    (tmp_path / "page.html").write_text(page_html("run", views), "utf-8")
    page.goto((tmp_path / "page.html").as_uri())
    assert colours(page) == ["red", "grey"]
    page.get_by_text("class 1").click()
    assert colours(page) == ["grey", "blue"]
    page.get_by_label("Sample", exact=True).select_option("b")
    assert colours(page) == ["grey", "red"]
    page.keyboard.press("ArrowUp")
    assert colours(page) == ["blue", "grey"]
    page.get_by_label("Previous sample").click()
    assert colours(page) == ["red", "grey"]
    assert "48.00 = 48.00 input + 0.00 bias" in page.locator("label:has(:checked)").inner_text()


@pytest.mark.parametrize(("shape", "key"), [((1, 2, 3), "tokens"), ((1, 2), "columns")])
def test_users_text_stays_text(page, shape, key):  # noqa: F811
    matrix = km.matrix(nn.Flatten(), torch.rand(shape))
    matrix.provenance |= {
        key: ["<b>x</b>", "</script>"],
        "class_names": dict.fromkeys("012345", MARKUP),
    }
    page.set_content(page_html(MARKUP, [(MARKUP, matrix_chart(matrix))], [MARKUP]))
    for place in ("h1", "option", "label b", ".note"):
        assert page.locator(place).first.inner_text() == MARKUP
    assert "<b>x</b>" in page.locator(".panel:visible").inner_text()
    page.goto("about:blank")
    page.set_content(matrix._repr_html_())
    assert "</script>" in page.inner_text("body")
    assert page.locator("img").count() == 0


def test_a_notebook_cell_computes_three_rows_only(monkeypatch):
    matrix = km.matrix(nn.Sequential(nn.Flatten(), nn.Linear(48, 500)), torch.rand(1, 3, 4, 4))
    asked, slope = [], slope_of(matrix)
    rows = slope.rows
    monkeypatch.setattr(slope, "rows", lambda index, *a: asked.extend(index) or rows(index, *a))
    html = matrix._repr_html_()
    assert asked == list(matrix.logits.topk(3).indices)
    assert html.count('class="map"') == 3
    assert "500 × 49" in html


def test_a_notebook_cell_shows_the_logits_when_rows_cannot_be_had(monkeypatch):
    def damaged(*_):
        raise km.StoreError("The file is damaged.")

    matrix = km.matrix(nn.Identity(), torch.tensor([1.5]))
    monkeypatch.setattr(slope_of(matrix), "rows", damaged)
    assert "1.50 = 1.50 input" in matrix._repr_html_()
    assert "The file is damaged." in matrix._repr_html_()
