"""One-hot columns as one feature, and the named features of a time series."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.api.named_features import found_features
from knowmat.explain.explanation import inputs_explained
from knowmat.explain.outputs import outputs
from knowmat.report.charts import input_charts
from knowmat.report.inputs import shown_inputs

NAMES = ["age", "colour=red", "colour=green", "colour=blue"]
SERIES = ["flow", "warmth", "sun"]


def people(count=200):
    draw = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "petal_length": draw.random(count),
            "petal_width": draw.random(count),
            "has_car": draw.integers(2, size=count),
            "has_house": draw.integers(2, size=count),
            "seen_ad": draw.integers(2, size=count),
            "seen_shop": draw.integers(2, size=count),
            "home_size": draw.integers(9, size=count),
            "home_type": draw.choice(["flat", "semi_detached", "semi_basement", "a b"], count),
            "home_owner": draw.choice(["no", "yes", "shared"], count),
            "pay_0": draw.choice(["-1", "0", "2"], count),
            "pay_2": draw.choice(["-1", "0", "2"], count),
        }
    )


def found(labels, rows, baseline=()):
    rows = np.array(rows, float)
    return found_features(labels, rows, np.reshape(baseline, (-1, len(labels))).astype(float))


def linear(names, row, baseline=None):
    layer = nn.Linear(len(names), 2).double().requires_grad_(False)
    M = km.matrix(layer, torch.tensor([row], dtype=torch.float64), baseline=baseline)
    M.provenance["columns"] = names
    return M, layer.weight


def charts(M, **options):
    inputs = shown_inputs(M, **options)
    return input_charts(inputs_explained(M, outputs(M, [0]), inputs, heat=True))


@pytest.mark.parametrize("drop_first", [False, True])
@pytest.mark.parametrize("encoder", ["_", "=", "scikit-learn"])
def test_encoded_columns_give_back_the_table(encoder, drop_first):
    table = people()
    words, numbers = list(table.columns[7:]), list(table.columns[:7])
    if encoder == "scikit-learn":
        compose = pytest.importorskip("sklearn.compose")
        from sklearn.preprocessing import OneHotEncoder

        steps = [("cat", OneHotEncoder(drop="first" if drop_first else None), words)]
        encode = compose.ColumnTransformer(steps, remainder="passthrough", sparse_threshold=0)
        rows, labels = encode.fit_transform(table), list(encode.get_feature_names_out())
        numbers = [f"remainder__{name}" for name in numbers]
    else:
        encoded = pd.get_dummies(table, prefix_sep=encoder, drop_first=drop_first)
        rows, labels = encoded.to_numpy(float), list(encoded.columns)
    features = found(labels, rows)
    assert sorted(features.names) == sorted(words + numbers)
    shown = pd.DataFrame(map(features.entries, rows), columns=features.names)
    dropped = {name: {table[name].min(): "(other)"} for name in words if drop_first}
    assert shown[words].to_numpy().tolist() == table[words].replace(dropped).to_numpy().tolist()


@pytest.mark.parametrize(
    ("labels", "rows", "baseline", "names"),
    [
        ("c=red c=dark_red", [[0, 0]], [], "c"),
        ("cat__c_red cat__c_blue", [[0, 0]] * 5, [], "c"),
        ("sex_f sex_m", [[1, 0]], [0.4, 0.6], "sex"),
        ("sex_f sex_m", [[1, 0]], [[0, 1], [1, 0]] * 3, "sex"),
        # The values contradict the names.
        ("c_red c_green c_blue", [[0, 1, 0]], [1, 1, 0], None),
        ("c=red c=green", [[0, 1]], [0.7, 0.6], None),
        ("c=red c=green", [[0, 2]], [], None),
        # The values cannot tell.
        ("c_red c_green c_blue", [[0, 1, 0]], [], None),
        ("c_red c_green c_blue", [[0, 1, 0]], [1, 0, 0], None),
        ("c_red c_green c_blue", np.eye(3), np.eye(3), None),
        ("cat__pet_insured cat__pet_tagged", [[1, 0]], [], None),
        ("a b a", [[3, 4, 5]], [], None),
        ("petal_length petal_width", [[1, 0]], [], None),
        ("petal_length petal_width", [[1, 0]], [0.5, 0.5], None),
        ("has_car has_house has_boat", [[1, 0, 0]], [], None),
        ("c_red c_green c_blue", [[0, 0, 0]], [], None),
        ("lag_1 lag_2 lag_3", [[0, 1, 0]], [], None),
        ("f_a f_b f_c f_d", [[0, 1, 0, 0.3]], [], None),
        ("age>=30 age>=40", [[1, 0]], [], None),
        ("home_type_a home_type_b home_owner_yes", [[1, 0, 0]], [], None),
        ("cat__home_owner_yes cat__home_alarm_yes", [[1, 0]], [], None),
        ("rare_a rare_b", [[1, 0], [0, 1]] + [[0, 0]] * 200, [], None),
    ],
)
def test_few_rows_are_summed_only_where_they_leave_little_doubt(labels, rows, baseline, names):
    assert found(labels.split(), rows, baseline).names == tuple((names or labels).split())


def test_a_feature_is_the_sum_of_its_columns():
    M, weight = linear(NAMES, [59, 0, 1, 0], torch.tensor([[40.0, 1, 0, 0]]).double())
    expected = torch.stack([19 * weight[:, 0], weight[:, 2] - weight[:, 1], M.bias], 1)
    torch.testing.assert_close(M.grouped("feature"), expected)
    assert list(M.to_pandas("feature").columns) == ["age", "colour", "bias"]
    assert M.to_pandas("column").equals(M.to_pandas())
    (chart,) = charts(M)
    assert (chart.labels, chart.entries) == (("age", "colour"), ("59", "green"))
    np.testing.assert_allclose(chart.values, expected[:1, :2])
    assert charts(M, groups="column")[0].entries == ("59", "0", "1", "0")


def test_the_user_can_say_which_columns_belong_together():
    M, weight = linear(["red", "lat", "green", "lon", "c=a", "c=b"], [0, 2, 1, 4, 1, 0])
    chosen = {"place": [1, "lon"], "colour": ["red", "green"]}
    table = M.to_pandas(chosen)
    assert list(table.columns) == ["colour", "place", "c=a", "c=b", "bias"]
    np.testing.assert_allclose(table["place"], 2 * weight[:, 1] + 4 * weight[:, 3])
    assert charts(M, groups=chosen)[0].entries == ("green", "mean 3", "1", "0")
    repeated = ["colour", "place", "colour", "place", "c", "c"]
    assert M.to_pandas(pd.Index(repeated))["place"].equals(table["place"])
    assert charts(M, groups=repeated)[0].entries == ("#2", "mean 3", "#1")
    assert charts(M, labels=repeated)[0].labels == tuple(repeated)


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ({"c": ["colour=rde"]}, "nearest are ..?colour=red"),
        ({"c": [4]}, "position from 0 to 3"),
        ({"c": "colour_red"}, "needs a list"),
        ({"c": [1], "d": ["colour=red"]}, "count twice"),
        (["a", "b"], "Give 4, one a column"),
        ("features", "'feature' takes"),
    ],
)
def test_a_bad_grouping_is_refused(by, message):
    with pytest.raises(km.InvalidInput, match=message):
        linear(NAMES, [59, 0, 1, 0])[0].grouped(by)


def test_a_store_has_the_same_features_in_every_row(tmp_path):
    """Alone, the first row would have a `tag` and no `sex`."""
    rows = [[1, 0, 0, 1, 0], [1, 1, 0, 0, 1]] * 3
    table = pd.DataFrame(rows, columns=["tag=a", "tag=b", "tag=c", "sex_f", "sex_m"])
    layer = nn.Linear(5, 1).double()
    store = km.compute(layer, table, tmp_path, progress=False)
    sums, names = store.to_pandas("feature"), ["tag=a", "tag=b", "tag=c", "sex"]
    assert list(sums.columns) == [*names, "bias"]
    store["0"].save(tmp_path / "first")
    for M in (store["0"], km.load(tmp_path / "first")):
        assert list(M.to_pandas("feature").columns) == [*names, "bias"]
        assert list(charts(M)[0].labels) == names
    np.testing.assert_allclose(sums["sex"], layer.weight[0, 3:].tolist() * 3)


def test_a_looked_up_category_shows_its_id():
    table = nn.Embedding(5, 1)
    inputs = torch.tensor([[2.5, 0, 1]]), torch.tensor([[3]])
    M = km.matrix(lambda x, city: x[:, :1] + table(city)[:, 0], inputs)
    (chart,) = charts(M, labels=["age", "c=a", "c=b", "city"])
    assert (chart.labels, chart.entries) == (("age", "c", "city"), ("2.5", "b", "3"))


def series(steps, features_last):
    """A linear model that keeps the steps apart, an input, and the entries as (features, steps)."""
    convolve, head = nn.Conv1d(3, 1, 1).double(), nn.Linear(steps, 1).double()
    x = torch.randn(1, 3, steps, dtype=torch.float64)
    entries = (convolve.weight[0] * head.weight * x[0]).detach()
    if features_last:
        return lambda x: head(convolve(x.mT)[:, 0]), x.mT, entries
    return lambda x: head(convolve(x)[:, 0]), x, entries


@pytest.mark.parametrize("features_last", [True, False])
def test_a_time_series_is_summed_by_feature_and_by_step(features_last, tmp_path):
    model, x, entries = series(7, features_last)
    explained = km.explain(model, x.contiguous(), labels=SERIES)
    assert all(f"\n{name} " in str(explained) for name in SERIES)
    explained.matrix.save(tmp_path / "m")
    for M in (explained.matrix, km.load(tmp_path / "m")):
        bars, steps = charts(M)
        assert (bars.kind, list(bars.labels)) == ("bars", SERIES)
        np.testing.assert_allclose(bars.values[0], entries.sum(1))
        np.testing.assert_allclose(steps.values.ravel(), entries.sum(0))
        np.testing.assert_allclose(M.to_pandas("feature")[SERIES].iloc[0], entries.sum(1))
        assert M.to_pandas()["sun[4]"].item() == pytest.approx(entries[2, 4].item())


def test_labels_of_the_steps_stay_tokens():
    for steps, features_last in [(7, True), (7, False), (3, True)]:
        model, x, _ = series(steps, features_last)
        (chart,) = charts(km.matrix(model, x.contiguous()), labels=list("abcdefg"[:steps]))
        assert chart.kind == "tokens"


def test_equally_many_steps_and_features_need_a_name_for_each_column():
    model, x, entries = series(3, features_last=True)
    M = km.matrix(model, x.contiguous())
    with pytest.raises(km.InvalidInput, match=r"names \* 3"):
        M.grouped(SERIES)
    np.testing.assert_allclose(M.grouped(SERIES * 3)[0, :-1], entries.sum(1))
    np.testing.assert_allclose(charts(M, labels=SERIES * 3)[0].values[0], entries.sum(1))


def test_a_series_beside_a_table_keeps_its_names():
    model, x, entries = series(7, features_last=True)
    inputs, labels = (x.contiguous(), torch.ones(1, 1).double()), {0: SERIES, 1: ["depth"]}
    M = km.explain(lambda x, depth: model(x) + 2 * depth, inputs, labels=labels).matrix
    assert [chart.labels for chart in charts(M)] == [tuple(SERIES), (), ("depth",)]
    np.testing.assert_allclose(M.grouped("feature")[0, :-1], [*entries.sum(1), 2])


def test_a_background_shows_what_one_row_cannot():
    background = torch.tensor([[0.0, 1, 1, 1, 0], [1, 0, 0, 0, 1]] * 3).double()
    M, _ = linear(["sex_f", "sex_m", "tag_a", "tag_b", "tag_c"], [1, 0, 1, 0, 0], background)
    assert list(M.to_pandas("feature").columns) == ["sex", "tag_a", "tag_b", "tag_c", "bias"]
    assert M.grouped("feature").shape == (2, 5)
