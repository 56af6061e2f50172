import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from torch import nn

import knowmat as km
from knowmat.core.records import Columns
from knowmat.explain.explanation import inputs_explained
from knowmat.explain.outputs import drawn_outputs
from knowmat.inside.source import TracedInside
from knowmat.report.charts import displacement_chart, input_charts
from knowmat.report.inputs import shown_inputs
from knowmat.report.matrix_plot import plot_displacement


def matrix_chart(matrix, classes=None, against=None, names=None, labels=None, patch=None):
    chosen, inputs = drawn_outputs(matrix, classes, against, names), shown_inputs(matrix, labels)
    return input_charts(inputs_explained(matrix, chosen, inputs, heat=False), patch)[0]


def linear(*shape, outputs=6, **provenance):
    """A linear model's matrix, and its entries W·diag(x) in the input's shape."""
    x = torch.rand(1, *shape, dtype=torch.float64)
    layer = nn.Linear(x.numel(), outputs).double().requires_grad_(False)
    matrix = km.matrix(nn.Sequential(nn.Flatten(), layer), x)
    matrix.provenance |= provenance
    return matrix, (layer.weight.view(-1, *shape) * x).numpy()


def texts(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=20)
    return [text.get_text() for text in figure.findobj(pyplot.Text) if text.get_visible()]


def test_a_map_sums_channels_and_subtracts_the_other_class():
    matrix, entries = linear(3, 5, 7)
    chart = matrix_chart(matrix, [4], against=1, names=list("abcdef"))
    np.testing.assert_allclose(chart.values[0], (entries[4] - entries[1]).sum(0))
    assert [output.name for output in chart.outputs] == ["e − b"]
    assert chart.outputs[0].bias == pytest.approx(float(matrix.bias[4] - matrix.bias[1]))


@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    patch=st.none() | st.integers(1, 12),
)
def test_whatever_is_drawn_sums_to_the_logit(shape, patch):
    matrix, _ = linear(*shape)
    view = matrix_chart(matrix, patch=patch)
    totals = [v.sum() + o.bias for v, o in zip(view.values, view.outputs, strict=True)]
    np.testing.assert_allclose(totals, matrix.logits.topk(3).values)


def test_red_raises_blue_lowers_and_each_is_drawn_in_its_place():
    x = torch.ones(1, 3, 6, 10)
    matrix = km.matrix(lambda x: (x[:, 0, 1, 8] - x[:, 2, 4, 0] + 2.5)[:, None], x)
    figure = matrix.plot()
    drawn = np.asarray(figure.axes[1].images[0].get_array())
    redness = drawn[..., 0] - drawn[..., 2]
    assert np.argwhere(redness > 0.1).tolist() == [[1, 8]]
    assert np.argwhere(redness < -0.1).tolist() == [[4, 0]]
    assert figure.axes[-1].get_xlim() == (-1, 1)
    assert "2.50 = 0.00 input + 2.50 bias" in texts(figure)


def test_the_picture_is_shown_without_its_normalisation():
    pixels = 0.3 + 0.4 * torch.rand(1, 3, 4, 4)
    matrix = km.matrix(nn.Flatten(), (pixels - 0.5) / 0.1)
    matrix.provenance["preprocessing"] = {"mean": [0.5], "std": [0.1]}
    np.testing.assert_allclose(matrix_chart(matrix).picture, pixels[0].permute(1, 2, 0), atol=1e-6)


def test_tokens_and_names_stay_text():
    tokens = ["$\\frac{$", " b\n", "_c"]
    matrix, entries = linear(3, 4, tokens=tokens, class_names={"2": "$\\oops$ x"})
    np.testing.assert_allclose(matrix_chart(matrix, [2]).values[0], entries[2].sum(1))
    assert {"$\\frac{$", " b\\n", "_c", "$\\oops$ x"} <= set(texts(matrix.plot([2])))


def test_bars_name_the_largest_columns_and_keep_the_sum():
    matrix, entries = linear(30)
    figure = matrix.plot([0], labels=[f"$\\c{i}$" for i in range(30)])
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert names[0] == f"$\\c{np.abs(entries[0]).argmax()}$"
    assert names[-2:] == ["the other 10", "bias"]
    assert sum(bar.get_width() for bar in figure.axes[0].patches) == pytest.approx(matrix.logits[0])
    assert names[0] in texts(figure)


@pytest.mark.parametrize(
    ("shape", "group", "patch"),
    [((3, 9, 6), "pixel", 1), ((3, 9, 6), "patch", 4), ((5, 4), "token", 1)],
)
def test_stored_group_sums_draw_as_the_whole_matrix_does(tmp_path, shape, group, patch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), 3))
    x = torch.rand(1, *shape)
    (stored,) = km.compute(model, x, tmp_path, group=group, patch=patch, progress=False).values()
    labels = list("abcde") if group == "token" else None
    whole = matrix_chart(km.matrix(model, x), labels=labels, patch=patch)
    summed = matrix_chart(stored)
    assert (summed.kind, summed.unit) == (whole.kind, whole.unit)
    np.testing.assert_allclose(summed.values[0], whole.values[0], atol=1e-6)
    assert f"contribution per {whole.unit}" in texts(stored.plot())


def test_a_displacements_columns_add_in_squares():
    columns = torch.zeros(2 * 3 * 4 + 1)
    columns[[5, 17, -1]] = torch.tensor([3.0, 4.0, 12.0])
    x = torch.rand(1, 2, 3, 4)
    (values,) = displacement_chart(columns, x, Columns()).values
    assert (values[1, 1], values.sum()) == (5, 5)
    words = texts(plot_displacement(columns, x, Columns()))
    assert {"Displacement 13", "85% of its square is in the bias column"} <= set(words)


def test_a_zero_matrix_draws_and_leaves_no_figure_open():
    figure = km.matrix(nn.Flatten(), torch.zeros(1, 1, 2, 2)).plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 3}, "ambiguous"),
        ({"classes": [99]}, "no row for output 99"),
        ({"classes": "all"}, "at most 32"),
        ({"classes": "best"}, "top5"),
        ({"against": [1, 2]}, "one output index"),
        ({"classes": [5], "names": ["a"]}, "no entry for output 5"),
        ({"labels": ["a"]}, "4 names"),
        ({"patch": 0}, "1 or more"),
    ],
)
def test_bad_options_name_the_fix(options, message):
    with pytest.raises(km.KnowmatError, match=message):
        linear(4, outputs=40)[0].plot(**options)


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))


def test_a_figure_says_whether_it_shows_the_heat_map_or_the_columns(tmp_path):
    matrix = km.matrix(small_cnn(), torch.rand(1, 3, 8, 8))
    matrix.save(tmp_path / "plain.safetensors")
    matrix.save(tmp_path / "inside.safetensors", inside=True)
    figures = {
        "Heat map": [matrix.plot(), km.load(tmp_path / "inside.safetensors").plot()],
        "input columns": [matrix.plot(columns=True)],
        "inside=True": [km.load(tmp_path / "plain.safetensors").plot()],
    }
    for words, drawn in figures.items():
        assert all(words in figure.get_suptitle() for figure in drawn)


@pytest.mark.parametrize(
    ("columns", "has_room", "work", "heading"),
    [
        (False, True, [("maps", [2, 0])], "Heat map"),
        (True, True, [("rows", [2, 0])], "input columns"),
        (False, False, [("maps", [2, 0]), ("rows", [2, 0])], "needs more memory"),
    ],
)
def test_a_figure_computes_only_what_it_draws(monkeypatch, columns, has_room, work, heading):
    matrix, done = km.matrix(small_cnn(), torch.rand(1, 3, 8, 8)), []
    real_maps, real_rows = TracedInside.maps, matrix.slope.rows

    def maps(inside, index):
        done.append(("maps", index.tolist()))
        if not has_room:
            raise km.TooLarge("No room.")
        return real_maps(inside, index)

    def rows(index, *rest):
        done.append(("rows", index.tolist()))
        real_rows(index, *rest)

    monkeypatch.setattr(TracedInside, "maps", maps)
    monkeypatch.setattr(matrix.slope, "rows", rows)
    assert heading in matrix.plot([2], against=0, columns=columns).get_suptitle()
    assert done == work


@pytest.mark.parametrize(
    ("weights", "bias", "warning"),
    [([5, -5.1], 0, "nearly cancel"), ([1, 0], 9, "only 10%"), ([4, 1], -6, "cancels these")],
)
def test_columns_that_explain_little_are_marked(weights, bias, warning):
    matrix = km.matrix(lambda x: x @ torch.tensor([weights]).T.float() + bias, torch.ones(1, 2))
    assert any(warning in text for text in texts(matrix.plot()))


@pytest.mark.parametrize("columns", [False, True])
def test_a_sound_has_a_time_axis(columns):
    convolve = nn.Conv1d(1, 2, 20, 20)
    matrix = km.matrix(lambda x: convolve(x[:, None]).abs()[..., 150].relu(), torch.randn(1, 4000))
    axes = matrix.plot([0], rate=2000, columns=columns).axes[0]
    assert (axes.get_xlabel(), axes.get_xlim()) == ("seconds", (0, 2))
    drawn = np.asarray(axes.images[0].get_array())
    assert abs(np.abs(drawn[0, :, 0] - drawn[0, :, 2]).argmax() / 200 - 1.5) < 0.02


def test_the_bars_of_a_sounds_stored_groups_stand_side_by_side():
    matrix, _ = linear(4, rate=100, groups={"by": "labels", "shape": [1, 400]})
    assert matrix.plot().axes[0].get_gridspec().get_geometry() == (1, 3)


def test_each_input_has_its_own_panel_and_groups_have_their_names():
    model, table = small_cnn(), nn.Embedding(9, 3)
    inputs = {"image": torch.rand(1, 3, 8, 8), "input_ids": torch.tensor([[1, 8]])}
    matrix = km.matrix(lambda image, input_ids: model(image) + table(input_ids).sum(1), inputs)
    figure = matrix.plot([0], labels={"input_ids": ["red", "fox"]})
    assert [band.get_suptitle().partition(":")[0] for band in figure.subfigs] == ["image", "tokens"]
    assert "fox" in texts(figure)
    groups = (torch.arange(194) >= 192).long()
    axes = matrix.plot([0], groups=groups, labels=["picture", "words"]).axes[0]
    drawn = {
        n.get_text(): bar.get_width()
        for n, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)
    }
    assert drawn["words"] == pytest.approx(float(table.weight.detach()[[1, 8], 0].sum()), 1e-5)
