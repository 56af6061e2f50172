import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import knowmat as km
from knowmat.explain.explanation import explanation_of
from knowmat.report.viewer import page_html
from tests.browser import browser, page  # noqa: F401

MARKUP = "</script><img src=x onerror=alert(1)> $a$ &amp;"


class Corners(nn.Module):
    """Output 0 is the top left of an 8 × 8 image, and output 1 is minus its bottom right."""

    def __init__(self):
        super().__init__()
        self.pool = nn.AvgPool2d(4)

    def forward(self, x):
        cells = self.pool(x).sum(1)
        return torch.stack([cells[:, 0, 0] + 1, -cells[:, 1, 1]], 1)


def colours(page):  # noqa: F811
    """The colour on the screen of the map's top left and bottom right."""
    shot = np.asarray(Image.open(io.BytesIO(page.locator(".frame").screenshot())), int)
    redness = [shot[at, at, 0] - shot[at, at, 2] for at in (20, -20)]
    return ["red" if r > 20 else "blue" if r < -20 else "grey" for r in redness]


def test_the_reader_picks_a_class_another_to_compare_a_depth_and_a_sample(page, tmp_path):  # noqa: F811
    matrices = {
        n: km.matrix(Corners(), s * torch.ones(1, 3, 8, 8)) for n, s in (("a", 1), ("b", -1))
    }
    matrices["a"].provenance["label"] = 1
    samples = [(name, explanation_of(M, 0, others=[1])) for name, M in matrices.items()]
    (tmp_path / "page.html").write_text(page_html("run", samples, keeps_class=True), "utf-8")
    page.goto((tmp_path / "page.html").as_uri())
    assert colours(page) == ["red", "grey"]
    assert page.inner_text("#title") == "class 0: 4.00 = 3.00 input + 1.00 bias"
    page.locator("#classes label", has_text="true label").click()
    assert colours(page) == ["grey", "blue"]
    page.get_by_label("Compare with").select_option(label="class 0")
    assert colours(page) == ["blue", "blue"]
    assert page.inner_text("#title").startswith("class 1 − class 0: −7.00")

    page.get_by_label("Depth", exact=True).select_option(label="pool")
    assert "They sum to −6.00, and later biases add −1.00" in page.inner_text("#heading")
    page.locator(".frame").hover(position={"x": 20, "y": 20})
    assert page.inner_text("#tip") == "y 0–3, x 0–3: −3.00"
    frame, scale = (page.locator(part).bounding_box() for part in (".frame", "#drawing .scale"))
    assert scale["x"] == frame["x"]
    assert 0 <= scale["y"] - frame["y"] - frame["height"] < 20

    page.get_by_label("Next sample").click()
    assert colours(page) == ["red", "red"]


def test_each_comparison_has_its_own_bars(page, tmp_path):  # noqa: F811
    layer = nn.Linear(22, 2).requires_grad_(False)
    layer.weight[0], layer.weight[1] = torch.arange(1.0, 23), 0
    layer.weight[1, 20:], layer.bias[:] = torch.tensor([20.5, 22]), torch.tensor([3.0, 1])
    km.explain(layer, torch.ones(1, 22), target=0).save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())

    def bars():
        words = page.locator("#drawing .bars > :not(.track)").all_inner_texts()
        return [" ".join(pair) for pair in zip(words[::2], words[1::2], strict=True)]

    assert bars()[0] == "feature 21 +22.00"
    assert bars()[19:] == ["feature 2 +3.00", "the other 2 +3.00", "bias +3.00"]
    page.get_by_label("Compare with").select_option(label="class 1")
    assert bars()[0] == "feature 19 +20.00"
    assert bars()[19:] == ["feature 0 +1.00", "the other 2 +0.50", "bias +2.00"]


@pytest.mark.parametrize("shape", [(1, 2, 3), (1, 2)])
def test_users_text_stays_text(page, shape, tmp_path):  # noqa: F811
    model = nn.Sequential(nn.Linear(shape[-1], 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(2))
    model(torch.rand(shape))
    found = km.explain(
        model, torch.rand(shape), labels=["<b>x</b>", "</script>"], names=[MARKUP] * 2
    )
    found.matrix.provenance["name"] = MARKUP
    found.save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    for place in ("h1", "label b"):
        assert page.locator(place).first.inner_text() == MARKUP
    assert "<b>x</b>" in page.inner_text("#drawing")
    page.goto("about:blank")
    page.set_content(found.matrix._repr_html_())
    assert page.locator("img").get_attribute("alt").startswith(MARKUP)  # The only one.
    found.save(tmp_path / "figure.svg")  # Matplotlib would read $a$ as mathematics.
    assert "$a$" in (tmp_path / "figure.svg").read_text("utf-8")
