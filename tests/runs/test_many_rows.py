"""Rows that are read, written and tabulated many at a time are as they are one by one."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import knowmat as km
from knowmat.inputs import open_inputs
from knowmat.inputs.tables.cells import plain, plain_numbers, values
from knowmat.runs import cost, matrix_job, recipe
from knowmat.store.matrix_file import KIND, read_matrix, write_matrices
from knowmat.store.tensor_file import TensorFile
from tests.stores import assert_same, flip, result_files
from tests.support import autograd_matrix, randomised, relative

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def mlp(dtype=torch.float64):
    model = randomised(nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))).to(dtype)
    model.class_names = ["low", "mid", "high"]
    return model


def table(count=40):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(5 * rng.normal(size=(count, 2)), columns=["age", "dose"])
    frame = frame.join(pd.get_dummies(rng.choice([*"abc"], count), prefix="site"))
    return frame.assign(label=rng.integers(0, 3, count))


def rows_of(frame):
    return torch.tensor(frame.drop(columns="label").to_numpy(float))


def as_form(form, frame, folder):
    path, x = folder / f"t.{form}", rows_of(frame)
    if form == "csv":
        frame.to_csv(path, index=False)
    elif form == "tsv":
        frame.to_csv(path, index=False, sep="\t", decimal=",")
    elif form == "npy":
        np.save(path, x.numpy())
    elif form == "safetensors":
        save_file({"x": x.contiguous()}, path)
    return {"tensor": x, "frame": frame}.get(form, path)


FORMS = ["tensor", "frame", "csv", "tsv", "npy", "safetensors"]


@pytest.fixture(autouse=True)
def _small_bundles(monkeypatch):
    """Forty rows make two tasks, of two files and of one."""
    monkeypatch.setattr(cost, "BUNDLE_COUNT", 16)
    monkeypatch.setattr(cost, "_FILE_GROWTH", 1)
    monkeypatch.setattr(cost, "_FEWEST_TASKS", 1)


@pytest.mark.parametrize("form", FORMS)
def test_rows_are_stored_with_no_work_for_each(form, tmp_path, monkeypatch):
    frame, model = table(), mlp()
    inputs = as_form(form, frame, tmp_path)
    monkeypatch.setattr(matrix_job.MatrixJob, "_read", None)
    monkeypatch.setattr(matrix_job, "write_matrices", None)
    store = km.compute(model, inputs, tmp_path / "out", progress=False)
    files = [TensorFile(path, KIND, "").content for path in result_files(store.folder)]
    assert sorted(len(file["items"]) for file in files) == [8, 16, 16]
    digests = {name: digest for file in files for name, _, digest in file["items"]}
    assert digests == {sample.name: sample.digest() for sample in open_inputs(inputs)}
    for (name, M), x in zip(store.items(), rows_of(frame).split(1), strict=True):
        assert relative(M.dense(), autograd_matrix(model, x)) < 1e-12
        assert M.provenance["name"] == name
    if form in ("frame", "csv", "tsv"):
        assert [M.provenance["label"] for M in store.values()] == list(frame.label)


@pytest.mark.parametrize("form", FORMS)
def test_bad_rows_fail_alone_and_changed_ones_are_noticed(form, tmp_path):
    frame, model, out = table(), mlp(torch.float32), tmp_path / "out"
    bad = frame.copy()
    bad.loc[[0, 7, 21], "dose"] = np.nan, np.inf, 1e300  # The last is too large for the model.
    with pytest.raises(km.KnowmatError, match="3 of 40") as error:
        km.compute(model, as_form(form, bad, tmp_path), out, progress=False)
    names = [sample.name for sample in open_inputs(as_form(form, frame, tmp_path))]
    assert set(error.value.failures) == {names[0], names[7], names[21]}
    store = km.compute(model, as_form(form, frame, tmp_path), out, progress=False)
    expected = torch.cat([autograd_matrix(mlp(), x) for x in rows_of(frame).split(1)])
    assert relative(torch.tensor(store.to_pandas().to_numpy()), expected) < 1e-5
    frame.loc[30, "age"] += 1e-9
    with pytest.raises(km.StoreError, match=r"30\]?', made from an input with other content\."):
        km.compute(model, as_form(form, frame, tmp_path), out, progress=False)


@pytest.mark.parametrize("options", [{}, {"classes": "top2"}, {"baseline": 0.5}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_batch_gives_the_bytes_that_its_matrices_would(tmp_path, monkeypatch, options, dtype):
    store = km.compute(mlp(dtype), table(), tmp_path / "a", progress=False, **options)
    for path in result_files(store.folder):
        file = TensorFile(path, KIND, "")
        notes = {key: file.content[key] for key in ("run", "items")}
        matrices = [read_matrix(file, n) for n in range(len(notes["items"]))]
        write_matrices(tmp_path / "again", matrices, notes=notes)
        again = TensorFile(tmp_path / "again", KIND, "")
        assert again.content == file.content
        ours, theirs = (f.path.read_bytes().split(b'"},"0.', 1)[1][:-8] for f in (file, again))
        assert ours == theirs
    monkeypatch.setattr(recipe.Recipe, "stores_as_computed", False)
    monkeypatch.setattr(matrix_job, "plain_members", lambda *_: [])
    assert_same(store, km.compute(mlp(dtype), table(), tmp_path / "b", progress=False, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"classes": "top2"},
        {"half": True},
        {"baseline": 0.5},
        {"baseline": table()[:3]},
        {"group": [0, 1, 1, 2, 0]},
    ],
)
def test_a_stores_tables_are_those_of_its_matrices(tmp_path, options):
    for shard in ("1/2", "0/2"):
        store = km.compute(mlp(), table(), tmp_path, shard=shard, progress=False, **options)
    for by in (None, "column") if "group" in options else (None, "feature", [0, 1, 0, 2, 2]):
        expected = pd.concat({name: M.to_pandas(by) for name, M in store.items()}, names=["input"])
        pd.testing.assert_frame_equal(store.to_pandas(by), expected, rtol=1e-14, atol=0)
    if "classes" not in options:
        pytest.importorskip("shap")
        found = store.to_shap(classes=[2, 0])
        each = [M.to_shap(classes=[2, 0]) for M in store.values()]
        np.testing.assert_allclose(found.values, [one.values for one in each], 1e-14)
        np.testing.assert_array_equal(found.base_values, [one.base_values for one in each])
        if "group" not in options:
            np.testing.assert_array_equal(found.data, [one.data for one in each])


def test_a_table_of_a_damaged_or_ambiguous_store_is_refused(tmp_path):
    x = rows_of(table())
    store = km.compute(mlp(), x, tmp_path / "a", progress=False)
    x[20] += 1
    other = km.compute(mlp(), x, tmp_path / "b", progress=False)
    shutil.copytree(store.folder, other.folder, dirs_exist_ok=True)
    with pytest.raises(km.StoreError, match="several matrices named '20'"):
        km.open_store(other.folder).to_pandas()
    flip(hit := result_files(store.folder)[1], -200)
    with pytest.raises(km.StoreError, match=hit.name):
        km.open_store(store.folder).to_pandas()


CELLS = st.text("0123456789eE+-., _", max_size=7) | st.sampled_from(["True", "FALSE", "nan", "١"])


@given(st.lists(CELLS, min_size=1, max_size=2), st.sampled_from([".", ",", ""]))
def test_a_number_read_quickly_has_its_only_meaning(cells, decimal):
    if (found := plain_numbers(cells, decimal)) is not None:
        assert [{number} for number in found] == [values(plain(cell), decimal) for cell in cells]
