"""`compute` with a baseline, and the forms that one is given in."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import knowmat as km
from knowmat.core.sampling import sampled
from knowmat.explain.explanation import explanation_of
from knowmat.inputs import open_inputs
from knowmat.models import as_model
from knowmat.report.charts import input_charts
from knowmat.runs import cost, recipe
from knowmat.runs.baseline import read_baseline
from tests.stores import result_files, secant_matrix, snapshot
from tests.support import randomised, relative

TEXT_MODEL = f"hf:{Path(__file__).parents[1] / 'promises/format-1/text-model'}"
NORMALISED = {"mean": 0.5, "std": 0.25}


def cnn():
    layers = nn.Conv2d(3, 2, 3), nn.Sigmoid(), nn.Flatten(), nn.Linear(32, 4)
    return randomised(nn.Sequential(*layers)).double()


def mlp():
    return randomised(nn.Sequential(nn.Linear(3, 5), nn.Sigmoid(), nn.Linear(5, 2))).double()


def pictures(count):
    return np.random.default_rng(count).integers(0, 256, (count, 6, 6, 3), "uint8")


def floats(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def table(count):
    return pd.DataFrame(np.random.default_rng(count).normal(size=(count, 3)), columns=[*"abc"])


def assert_from(store, model, x, b, tolerance=1e-12):
    assert len(store) == len(x)
    for M, one in zip(store.values(), x.split(1), strict=True):
        assert relative(M.dense(), secant_matrix(model, one, b)) < tolerance


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("way", ["together", "inside", "streamed"])
def test_stored_matrices_equal_autograd(tmp_path, monkeypatch, count, way):
    if way == "streamed":
        for module in (cost, recipe):
            monkeypatch.setattr(module, "BUNDLE_BYTES", 1)
    batches, batch_matrices = [], recipe.batch_matrices
    monkeypatch.setattr(
        recipe, "batch_matrices", lambda *a: batches.append(batch_matrices(*a)) or batches[-1]
    )
    model, x, b = cnn(), torch.randn(3, 3, 6, 6).double(), torch.randn(count, 3, 6, 6).double()
    store = km.compute(model, x, tmp_path, baseline=b, inside=way == "inside", progress=False)
    assert_from(store, model, x, b)
    assert [len(batch) for batch in batches] == ([3] if way == "together" else [])
    assert (store.settings["rule"], store["2"].rule) == ("secant", "secant")
    assert store["2"].baseline.equal(b)
    if way == "inside":
        change = model(x[2:])[0] - model(b).mean(0)
        torch.testing.assert_close(store["2"].heatmap().sum((1, 2)), change)


@pytest.mark.parametrize("count", [1, 3])
def test_group_sums_in_half_precision_keep_only_the_words(tmp_path, count):
    model, x, b = cnn(), torch.randn(2, 3, 6, 6).double(), torch.randn(count, 3, 6, 6).double()
    options = {"baseline": b, "group": "pixel", "half": True}
    km.compute(model, x, tmp_path, count=1, **options)
    M, whole = km.compute(model, x, tmp_path, **options)["1"], secant_matrix(model, x[1:], b)
    expected = torch.column_stack([whole[:, :-1].view(4, 3, 36).sum(1), whole[:, -1]])
    assert relative(M.dense(), expected) < 1e-3
    assert M.baseline is None
    assert M.provenance["baseline"] == km.matrix(model, x[1:], baseline=b).provenance["baseline"]


def test_each_image_gets_its_own_blur(tmp_path):
    model, x = cnn(), torch.randn(3, 3, 6, 6).double()
    km.compute(model, x, tmp_path, baseline="blur", count=1)
    store = km.compute(model, x, tmp_path, baseline="blur")
    for M, one in zip(store.values(), x.split(1), strict=True):
        b = km.matrix(model, one, baseline="blur").baseline
        assert relative(M.dense(), secant_matrix(model, one, b)) < 1e-12


def test_every_form_of_one_picture_is_preprocessed_alike_and_resumes(tmp_path):
    model, x, [b] = cnn(), pictures(2), pictures(1)
    Image.fromarray(b).save(tmp_path / "b.png")
    out = tmp_path / "out"
    store = km.compute(model, x, out, baseline=tmp_path / "b.png", **NORMALISED)
    assert_from(store, model, floats(x) * 4 - 2, floats(b[None]) * 4 - 2, 1e-6)
    assert store["0"].provenance["baseline"] == "b.png"
    before = snapshot(out)
    planes = floats(b[None])[0]
    for form in (Image.fromarray(b), b, b[None], planes, planes[None], (planes,)):
        km.compute(model, x, out, baseline=form, **NORMALISED)
    for other in (b // 2, 0, "blur", None):
        with pytest.raises(km.StoreError, match='baseline: was "contents'):
            km.compute(model, x, out, baseline=other, **NORMALISED)
    assert snapshot(out) == before


def test_a_number_fills_the_normalised_input(tmp_path):
    model, x = cnn(), pictures(2)
    store = km.compute(model, x, tmp_path, baseline=0, **NORMALISED)
    assert_from(store, model, floats(x) * 4 - 2, torch.zeros(1, 3, 6, 6), 1e-6)
    assert store["0"].provenance["baseline"] == "0 after normalisation"
    assert km.compute(model, x, tmp_path, baseline=0.0, **NORMALISED).settings["baseline"] == 0


def test_three_grey_pictures_are_not_one_in_colour():
    model, grey = as_model(cnn(), "cpu"), pictures(3)[..., 0]
    background = read_baseline(model, grey, like=open_inputs(grey)[0]).value
    assert background.shape == (3, 1, 6, 6)


def test_a_large_table_is_sampled_and_says_so(tmp_path):
    model, x, train = mlp(), table(2), table(150)
    train.assign(target=1).to_csv(tmp_path / "train.csv", index=False)
    store = km.compute(model, x, tmp_path / "out", baseline=tmp_path / "train.csv")
    rows = torch.tensor(train.to_numpy()[sampled(range(150), 100)])
    assert_from(store, model, torch.tensor(x.to_numpy()), rows)
    assert store["1"].provenance["baseline"] == "100 of the 150 inputs in train.csv"
    like, loaded = open_inputs(x)[0], as_model(model, "cpu")
    assert read_baseline(loaded, train.to_numpy(), like=like)[0].shape == (150, 3)
    mean = read_baseline(loaded, train.mean(), like=like).value
    torch.testing.assert_close(mean, torch.tensor(train.to_numpy()).mean(0, keepdim=True))


def test_a_row_with_a_gap_is_left_out_of_a_background(tmp_path):
    model, x, train = mlp(), table(2), table(5)
    train.mask(np.eye(5, 3, -4) > 0).to_csv(tmp_path / "gap.csv", index=False)
    with pytest.warns(RuntimeWarning, match="leaves out 1 input .* Line 6"):
        store = km.compute(model, x, tmp_path / "out", baseline=tmp_path / "gap.csv")
    assert_from(store, model, torch.tensor(x.to_numpy()), torch.tensor(train[:4].to_numpy()))
    assert store["0"].provenance["baseline"] == "4 of the 5 inputs in gap.csv"


@pytest.mark.parametrize("group", [[0, 1, 1], [2, 0, 1]])
def test_a_tables_stored_sums_are_shown_as_groups_from_a_mean(tmp_path, group):
    M = km.compute(mlp(), table(2), tmp_path, baseline=table(4), group=torch.tensor(group))["0"]
    (chart,) = input_charts(explanation_of(M, 0))
    assert chart.names == [f"group {number}" for number in sorted(set(group))]
    assert "on average over" in chart.outputs[0].headline


def test_a_sample_never_changes():
    """Stores hold the digest of what was drawn."""
    assert sampled("abcdefghij", 3) == ["d", "f", "h"]
    assert sampled("ab", 3) == ["a", "b"]


def test_several_inputs_with_ids(tmp_path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.numbers = nn.Embedding(9, 3), nn.Linear(2, 3)

        def forward(self, ids, x):
            return (self.words(ids).sum(1) + self.numbers(x)).tanh()

    model = randomised(Mixed()).double()
    x, b = ({"ids": torch.randint(9, (n, 4)), "x": torch.randn(n, 2).double()} for n in (2, 3))
    km.compute(model, x, tmp_path, baseline=b, count=1)
    M = km.compute(model, x, tmp_path, baseline=dict(reversed(b.items())))["1"]
    torch.testing.assert_close(M.dense()[:, :-1].sum(1), model(**x)[1] - model(**b).mean(0))
    with pytest.raises(km.StoreError, match="baseline: was"):
        km.compute(model, x, tmp_path, baseline=b | {"ids": (b["ids"] + 1) % 9})


@pytest.mark.parametrize("group", [None, "token"])
def test_a_token_stands_in_for_the_words_of_each_text(tmp_path, group):
    texts, options = ["a fine film", "a film"], {"baseline": "[MASK]", "group": group}
    km.compute(TEXT_MODEL, (), tmp_path, text=texts[:1], **options)
    store, model = km.compute(TEXT_MODEL, (), tmp_path, text=texts, **options), as_model(TEXT_MODEL)
    for text, M in store.items():
        masked = model.tokenizer("[MASK] " * len(text.split()), return_tensors="pt")
        logits = model.module.network(masked["input_ids"]).logits[0, -1]
        torch.testing.assert_close(M.bias, logits[list(M.classes)])
        torch.testing.assert_close(M.dense().sum(1), M.logits)
        assert M.provenance["baseline"] == "'[MASK]' for each token"


def test_a_text_is_the_baseline_of_texts_as_long(tmp_path):
    with pytest.raises(km.KnowmatError, match="has 4 tokens, and a fine film has 5"):
        km.compute(TEXT_MODEL, (), tmp_path, text=["a fine film", "a film"], baseline="fine a")
    assert km.open_store(tmp_path)["a film"].provenance["baseline"] == "'fine a'"
    for bad, message in ((0, "one token, such as"), ("zebra", "not in the model's vocabulary")):
        with pytest.raises(km.InvalidInput, match=message):
            km.compute(TEXT_MODEL, (), tmp_path / "new", text="a film", baseline=bad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": table(4)[[*"bac"]]}, "Feature 1 is 'b' in the baseline and 'a' in the"),
        ({"baseline": table(2).mask(np.eye(2, 3) > 0)}, "baseline cannot be used. Row 0"),
        ({"baseline": np.zeros((2, 4))}, "shape"),
        ({"baseline": float("nan")}, "(?i)nan|finite"),
        ({"baseline": "blur"}, "image"),
        ({"baseline": "train.cvs"}, "no file or folder 'train.cvs'"),
        ({"baseline": ""}, "no file or folder ''"),
        ({"baseline": object()}, "baseline cannot be read"),
        ({"baseline": 0, "rule": "tangent"}, "tangent"),
        ({"rule": "secant"}, "baseline"),
    ],
)
def test_a_bad_baseline_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(km.InvalidInput, match=message):
        km.compute(mlp(), table(3), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_so_is_a_background_whose_last_input_takes_another_branch(tmp_path):
    background = torch.tensor([[1.0, 2], [2, 1], [-1, -1]])
    with pytest.raises(km.InvalidInput, match="baseline"):
        km.compute(
            lambda x: x.tanh() if x.sum() > 0 else x.sin(),
            torch.ones(2, 2),
            tmp_path / "out",
            baseline=background,
        )
    assert not (tmp_path / "out").exists()


def test_the_estimate_and_the_tasks_count_the_background(tmp_path, monkeypatch):
    model, x, b = nn.Linear(400, 1), torch.randn(8, 400), torch.randn(20, 400)
    monkeypatch.setattr(cost, "BUNDLE_BYTES", 4 * 20 * 401 * 4)
    store = km.compute(model, x, tmp_path / "a", baseline=b, progress=False)
    sizes = [file.stat().st_size for file in result_files(store.folder)]
    assert len(sizes) == 2
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0.9 * sum(sizes)))
    with pytest.raises(km.TooLarge, match="from a background of 20"):
        km.compute(model, x, tmp_path / "b", baseline=b)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1.1 * sum(sizes)))
    assert len(km.compute(model, x, tmp_path / "b", baseline=b, progress=False)) == 8
