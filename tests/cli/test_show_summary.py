"""`knowmat show` on a store of a table's rows."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from torch import nn

import knowmat as km
from knowmat.api import one_hot
from knowmat.explain.saved import Selection
from tests.cli.test_show import cells, show  # noqa: F401

WEIGHT = np.array([[1.0, 0.1, 4, -4], [-2, 0, 0, 1]])
TABLE = pd.DataFrame(
    {
        "age": [-3.0, -2, -1, 1, 2, 3, 4, 4],
        "$\\dose$": [1.0, 2, 3, 4, 5, 6, 7, 8],
        "sex_f": [1.0, 0] * 4,
        "sex_m": [0.0, 1] * 4,
    }
)


def compute(folder, **options):
    layer = nn.Linear(4, 2, bias=False).double()
    layer.load_state_dict({"weight": torch.tensor(WEIGHT)})
    layer.class_names = ["ill", "well"]
    km.compute(layer, TABLE, folder, progress=False, **options)
    return folder


def by_feature(weight, table=TABLE):
    entries = table.to_numpy() * weight
    return {"age": entries[:, 0], "$\\dose$": entries[:, 1], "sex": entries[:, 2:].sum(1)}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return compute(tmp_path_factory.mktemp("plain"))


def test_features_are_ranked_by_their_mean_size(show, plain):  # noqa: F811
    text = show(plain, "--classes", "ill", "--limit", 1)
    assert "Mean absolute contribution over 8 rows, measured from zero" in text
    assert cells(text)[-5:-1] == [
        ["feature", "ill"],
        ["sex", "4.00"],
        ["age", "2.50"],
        ["$\\dose$", "0.45"],
    ]
    assert "--baseline" in text
    assert ["sex_f", "2.00", "0.00"] in cells(show(plain, "--columns"))


def test_json_holds_the_summary_from_a_baseline(show, tmp_path):  # noqa: F811
    folder = compute(tmp_path / "out", baseline=TABLE)
    record = json.loads(show(folder, "--against", "well", "--json"))
    expected = by_feature(WEIGHT[0] - WEIGHT[1], TABLE - TABLE.mean())
    found, (own,) = record["summary"], record["summary"]["classes"]
    assert (found["features"], own["name"]) == (["age", "sex", "$\\dose$"], "ill − well")
    sizes = [np.abs(expected[name]).mean() for name in found["features"]]
    np.testing.assert_allclose(own["mean_absolute"], sizes)
    assert record["matrices"][0]["columns"] == list(TABLE.columns)
    text = show(folder)
    assert f"measured from {found['baseline']}" in text
    assert "--baseline" not in text


def test_each_dot_lies_at_its_contribution_with_its_values_colour(plain):
    figure = Selection(plain, None, [0], None, 1).figure(None)
    axes, expected = figure.axes[0], by_feature(WEIGHT[0])
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names == ["sex", "age", "$\\dose$"]
    for line, (name, dots) in enumerate(zip(names, axes.collections, strict=True)):
        along, down = dots.get_offsets().T
        np.testing.assert_allclose(np.sort(along), np.sort(expected[name]))
        assert (np.abs(down - line) < 0.5).all()
    colours = dots.get_facecolors()[np.argsort(along)]
    np.testing.assert_allclose(colours[[0, -1]], pyplot.get_cmap("viridis")([0.0, 1.0]))
    places = {text.get_text(): text.get_position()[0] for text in axes.texts}
    assert places["m"] < -3 < 3 < places["f"]


def test_one_row_is_shown_alone_with_the_features_of_all(show, plain):  # noqa: F811
    """By itself, a row cannot show that `sex_f` and `sex_m` belong together."""
    text = show(plain, "1", "-o", "one.svg")
    assert ["sex", "1.00", "−4.00"] in cells(text)
    assert "Mean absolute" not in text
    show(plain, "-o", "all.svg")
    for name, is_summary in (("one.svg", False), ("all.svg", True)):
        with open(name, encoding="utf-8") as file:
            assert ("A dot for each" in file.read()) == is_summary


def test_a_large_store_is_sampled_and_says_so(show, plain, monkeypatch):  # noqa: F811
    monkeypatch.setattr(one_hot, "_MOST_ROWS", 6)
    assert "over a random 6 of the 8 rows" in show(plain)


def test_a_class_counts_only_the_rows_that_kept_it(show, tmp_path):  # noqa: F811
    folder = compute(tmp_path / "out", classes="top1")
    tops = (TABLE.to_numpy() @ WEIGHT.T).argmax(1)
    for own in json.loads(show(folder, "--json"))["summary"]["classes"]:
        rows = TABLE[tops == own["class"]]
        sizes = [np.abs(v).mean() for v in by_feature(WEIGHT[own["class"]], rows).values()]
        assert own["rows"] == len(rows)
        np.testing.assert_allclose(sorted(own["mean_absolute"]), sorted(sizes))
    assert "only the rows that rank it high" in show(folder)


def test_images_get_no_summary(show, tmp_path):  # noqa: F811
    km.compute(nn.Flatten(), torch.rand(2, 3, 2, 2), tmp_path / "out", progress=False)
    assert "summary" not in json.loads(show("out", "--json"))
