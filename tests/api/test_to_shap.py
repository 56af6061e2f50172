import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from torch import nn

import knowmat as km

shap = pytest.importorskip("shap")


@pytest.fixture(autouse=True)
def no_windows():
    matplotlib.use("Agg")
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def table():
    draw = np.random.default_rng(0)
    colours = ["red", "green", "blue"] * 4
    raw = pd.DataFrame({"age": draw.random(12), "dose": draw.random(12), "colour": colours})
    return pd.get_dummies(raw, dtype=float)


def stored(table, folder, outputs, **options):
    layer = nn.Linear(5, outputs).double().requires_grad_(False)
    return layer, km.compute(layer, table, folder, progress=False, **options)


def drawn(plot, *arguments, **options):
    """The texts of one of SHAP's plots."""
    pyplot.close("all")
    plot(*arguments, show=False, **options)
    return " | ".join(text.get_text() for text in pyplot.gcf().findobj(pyplot.Text))


@pytest.mark.parametrize("outputs", [1, 3])  # As many as there are features.
def test_a_linear_model_gives_what_shap_gives(table, tmp_path, outputs):
    layer, store = stored(table, tmp_path, outputs, baseline=table)
    weights = layer.weight.numpy().squeeze(), layer.bias.numpy().squeeze()
    theirs = shap.LinearExplainer(weights, table)(table)
    ours = store.to_shap("column")
    assert ours.feature_names == theirs.feature_names
    for field in ("values", "base_values", "data"):
        assert getattr(ours, field).shape == getattr(theirs, field).shape
        np.testing.assert_allclose(getattr(ours, field), getattr(theirs, field), atol=1e-12)
    summed, one = store.to_shap(), store["1"].to_shap()
    np.testing.assert_allclose(summed[:, "colour"].values, theirs.values[:, 2:].sum(1), atol=1e-12)
    np.testing.assert_allclose(one.values, summed.values[1])
    np.testing.assert_allclose(one.base_values, theirs.base_values[1])
    assert one.display_data.tolist() == [table.age[1], table.dose[1], "green"]


@pytest.mark.parametrize("outputs", [1, 3])
def test_shaps_own_plots_run(table, tmp_path, outputs):
    _, store = stored(table, tmp_path, outputs)
    every, one = store.to_shap(), store["1"].to_shap()
    if outputs > 1:
        every, one = every[:, :, "class 2"], one[:, 2]
    assert list(one.feature_names) == ["age", "dose", "colour"]
    assert "green = colour" in drawn(shap.plots.waterfall, one)
    assert "green = colour" in drawn(shap.plots.bar, one)
    assert "green" in shap.plots.force(one).html()
    assert "blue" in drawn(shap.plots.scatter, every[:, "colour"], color=every)
    for plot in (shap.plots.beeswarm, shap.plots.bar, shap.plots.heatmap):
        assert "colour" in drawn(plot, every)


def test_a_store_of_one_row_keeps_its_first_axis(table, tmp_path):
    assert stored(table[:1], tmp_path, 2)[1].to_shap().shape == (1, 5, 2)


def test_a_row_and_then_a_class_can_be_taken(table, tmp_path):
    layer, store = stored(table, tmp_path, 2)
    one = store.to_shap()[4][:, 1]
    assert one.values[0] == pytest.approx(layer.weight[1, 0] * table.age[4])
    np.testing.assert_allclose(store["4"].to_shap(classes=[1]).values, one.values)


def test_rows_line_up_by_class_whatever_their_rank(tmp_path):
    x = torch.tensor([[3.0, 2, 1], [1, 2, 3], [2, 3, 1]])
    store = km.compute(nn.Identity(), x, tmp_path / "2", classes="top2", progress=False)
    with pytest.raises(km.InvalidInput, match=r"Choose among classes=\[1\]"):
        store.to_shap()
    with pytest.raises(km.InvalidInput, match="differs from input to input"):
        store.to_shap(classes="top1")
    assert store.to_shap(classes=[1]).values.tolist() == (x * torch.eye(3)[1]).tolist()
    store = km.compute(nn.Identity(), x.flip(0), tmp_path / "3", classes="top3", progress=False)
    assert store.to_shap().values.tolist() == x.flip(0).diag_embed().tolist()


@pytest.mark.parametrize("classes", [[1], [0, 1]])
def test_an_image_has_its_channels_last(classes):
    layer, x = nn.Linear(60, 2).double(), torch.rand(1, 3, 4, 5, dtype=torch.float64)
    M = km.matrix(nn.Sequential(nn.Flatten(), layer), (x - 0.5) / 0.1, classes=classes)
    M.provenance["preprocessing"] = {"mean": [0.5], "std": [0.1]}
    ours = M.to_shap()
    entries = (layer.weight.detach().view(2, 3, 4, 5) * M.input)[classes].permute(2, 3, 1, 0)
    np.testing.assert_allclose(ours.values, entries.squeeze())
    np.testing.assert_allclose(ours.data, x[0].permute(1, 2, 0))
    assert "SHAP value" in drawn(shap.plots.image, ours)


@pytest.mark.parametrize("classes", [[1], [0, 1]])
def test_a_text_has_a_value_for_each_token(classes):
    words = nn.Embedding(9, 2)
    ids = {"input_ids": torch.tensor([[4, 7, 4]])}
    labels = {"input_ids": ["the", " fox", "the"]}
    found = km.explain(lambda input_ids: words(input_ids).sum(1), ids, labels=labels)
    M = km.matrix(lambda input_ids: words(input_ids).sum(1), ids, classes=classes)
    M.provenance["inputs"] = found.matrix.provenance["inputs"]
    ours = M.to_shap()
    np.testing.assert_allclose(ours.values, words.weight.detach()[[4, 7, 4]][:, classes].squeeze())
    assert "fox" in shap.plots.text(ours, display=False)


def test_the_texts_of_a_store_keep_their_own_lengths(tmp_path):
    words = nn.Embedding(9, 2)
    texts = [{"input_ids": torch.tensor(ids)} for ids in ([4, 7, 4], [1, 2])]
    store = km.compute(lambda input_ids: words(input_ids).sum(1), texts, tmp_path, progress=False)
    ours = store.to_shap()
    np.testing.assert_allclose(ours[1].values, words.weight.detach()[[1, 2]])
    assert " 7" in shap.plots.text(ours, display=False)
    assert " 7" in shap.plots.text(store.to_shap(classes=[1]), display=False)


def test_stored_sums_show_no_input(table, tmp_path):
    layer, store = stored(table, tmp_path, 1, group=torch.tensor([0, 0, 1, 1, 1]))
    ours = store.to_shap()
    assert ours.data is None
    np.testing.assert_allclose(ours.values[:, 1], table.iloc[:, 2:] @ layer.weight[0, 2:].numpy())


def test_without_shap_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(km.KnowmatError, match="pip install shap"):
        km.matrix(nn.Linear(2, 1), torch.ones(1, 2)).to_shap()
