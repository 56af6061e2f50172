"""What figures, text and pages show of a matrix with a baseline."""

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.explain.matrices import matrix_record, matrix_text
from knowmat.explain.outputs import outputs
from knowmat.report.record import Baseline, Output
from knowmat.report.terminal import listing
from tests.browser import browser, page  # noqa: F401
from tests.report.test_plot import matrix_chart, texts
from tests.report.test_viewer import MARKUP, Corners


@pytest.fixture
def row():
    """From a mean of 100, the features add 1, −6 and 4. The second output is 1 + age."""
    layer = nn.Linear(3, 2).double().requires_grad_(False)
    layer.weight[:] = torch.tensor([[0.5, -2, 4], [1, 0, 0]])
    layer.bias[:] = torch.tensor([71.5, 1])
    rows = torch.tensor([[59.0, 3, 1], [55, -3, -1]]).double()
    return km.explain(layer, rows, index=0, labels=["age", "dose", "sex"], names=["risk", "b"])


def test_a_waterfall_runs_from_the_backgrounds_mean_to_the_output(row):
    for figure in (row.plot(), row.matrix.plot([0])):
        assert "bias" not in " ".join(texts(figure))
        axes = figure.axes[0]
        names = [label.get_text() for label in axes.get_yticklabels()]
        assert names == ["the background's mean", "dose = 3", "sex = 1", "age = 59", "this input"]
        assert [bar.get_x() for bar in axes.patches] == pytest.approx([100, 94, 98])
        assert [bar.get_width() for bar in axes.patches] == pytest.approx([-6, 4, 1])
    lines = [" ".join(line.split()) for line in str(row).splitlines()]
    assert "risk: 99.00 = 100.00 on average over the table's 2 rows − 1.00 from the input" in lines
    assert "sex = 1 4.00 98.00" in lines


def test_the_page_has_a_waterfall_for_each_comparison(row, page, tmp_path):  # noqa: F811
    row.save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    page.get_by_label("Compare with").select_option(label="b")
    assert page.inner_text("#title").startswith("risk − b: 39.00 = 42.00 on average over the table")
    assert page.locator("#drawing .bars > :not(.track)").all_inner_texts() == [
        *("the background's mean", "42.00", "dose = 3", "−6.00", "sex = 1", "+4.00"),
        *("age = 59", "−1.00", "this input", "39.00"),
    ]
    start, down, up = (page.locator(".track span").nth(n).bounding_box() for n in range(3))
    assert down["x"] + down["width"] == pytest.approx(start["x"], abs=1)
    assert (up["x"], up["width"]) == pytest.approx((down["x"], down["width"] * 4 / 6), abs=1)
    assert "bias" not in page.inner_text("body")


def test_a_waterfall_beside_another_input_still_ends_at_the_output():
    def model(image, numbers):
        return image.sum((1, 2, 3))[:, None] + numbers.sum(1, keepdim=True)

    inputs = torch.ones(1, 1, 2, 2), torch.tensor([[2.0, 1]])
    lines = str(km.explain(model, inputs, baseline=0.0)).splitlines()
    assert [line.split()[-2:] for line in lines if "the other inputs" in line] == [["4.00", "7.00"]]


def test_an_images_page_and_figure_show_no_bias_and_no_flat_curve(page, tmp_path):  # noqa: F811
    found = km.explain(Corners(), torch.ones(1, 3, 8, 8), baseline=0.5)
    drawn = " ".join(texts(found.plot()))
    assert "4.00 = 2.50 at the baseline + 1.50 from the input" in drawn
    assert "contribution per position: red raises" in drawn
    found.save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    page.get_by_label("Depth", exact=True).select_option(label="pool")
    assert page.inner_text("#heading").endswith("They sum to +1.50.")
    for text in (drawn, page.inner_text("body")):
        assert "measured from 0.5" in text
        assert not any(word in text for word in ("bias", "all units", "logit is made"))


def test_only_columns_that_cancel_each_other_get_a_warning():
    def warning(*pixels):
        x = torch.tensor([[[pixels]]])
        return matrix_chart(km.matrix(lambda x: x.sum(3) + 50, x, baseline=0.0)).warnings[0]

    assert warning(1.0, 2.0) == warning(-20.0, -20.0) == ""
    assert warning(9.0, -8.5).startswith("These nearly cancel")


def test_what_goes_round_a_layer_is_not_called_the_baselines_output():
    model = nn.ModuleDict({"branch": nn.ReLU()})
    model.forward = lambda x: model["branch"](x) + 2 * x
    matrix = km.matrix(model, torch.tensor([[3.0]]), baseline=1.0)
    assert outputs(matrix, [0])[0].caption == "9.00 = 3.00 baseline + 6.00 input"
    assert outputs(matrix.between("branch"), [0])[0].caption == "9.00 = 2.00 input + 7.00 bias"


def test_a_saved_matrix_says_what_it_is_measured_from(row, tmp_path):
    row.matrix.save(tmp_path / "row.safetensors")
    matrix = km.load(tmp_path / "row.safetensors")
    assert matrix_record(matrix)["baseline"] == "the table's 2 rows"
    assert "measured from the table" in matrix_text(matrix)
    assert "on average over the table" in matrix._repr_html_()
    for text in (matrix_text(matrix), listing([("row", matrix, outputs(matrix, "top1")[0])])):
        words = " ".join(text.split())
        assert "logit = baseline + input" in words
        assert "risk 99.00 100.00 −1.00" in words
        assert "bias" not in words


def test_a_baselines_name_stays_text(row, page, tmp_path):  # noqa: F811
    output = Output(0, "a", 3, 1, baseline=Baseline("{} {0}.png"))
    assert output.headline == "3.00 = 1.00 at {} {0}.png + 2.00 from the input"
    row.matrix.provenance["baseline"] = MARKUP + r" $\no$"
    assert MARKUP in " ".join(" ".join(texts(row.matrix.plot())).split())
    row.save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    assert MARKUP in page.inner_text("#facts")
