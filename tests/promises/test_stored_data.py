"""Stored data keeps opening, and a stopped run resumes without computing anything twice."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import knowmat as km
from tests.promises import jobs
from tests.stores import snapshot


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_released_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))


@pytest.mark.parametrize("name", jobs.STORES)
def test_a_released_store_opens_whole(name):
    store = km.open_store(f"stores/{name}")
    assert len(store) == 2
    with np.load("expected.npz") as expected:
        for key, matrix in store.items():
            np.testing.assert_allclose(matrix.dense(), expected[f"{name} {key}"], rtol=1e-6)


@pytest.mark.parametrize("name", jobs.STORES)
def test_a_released_store_resumes(name):
    folder = Path("stores", name)
    before = snapshot(folder / "matrices")
    finished = list(km.open_store(folder))
    jobs.STORES[name](folder, 2)
    assert snapshot(folder / "matrices") == before

    resumed, fresh = jobs.STORES[name](folder, 3), jobs.STORES[name]("fresh", 3)
    after = snapshot(folder / "matrices")
    assert before.items() < after.items() and len(after) == len(before) + 1
    assert list(resumed) == list(fresh) and list(resumed)[:2] == finished
    for key, matrix in fresh.items():
        rounding = 2e-3 if name == "half" else 1e-4
        torch.testing.assert_close(resumed[key].dense(), matrix.dense(), rtol=rounding, atol=1e-4)


@pytest.mark.parametrize("name", jobs.STUDIES)
def test_a_released_study_resumes(name):
    folder = Path("studies", name)
    released = json.loads((folder / "summary.json").read_text("utf-8"))
    samples = (folder / "samples.csv").read_text("utf-8").count("\n") - 1
    before = snapshot(folder / "tasks") | snapshot(Path("pairs"))
    result = jobs.STUDIES[name](folder)
    assert snapshot(folder / "tasks") | snapshot(Path("pairs")) == before
    assert not result.failed and len(result.samples) == samples
    slope = {} if name == "counterfactual" else {"rule": "paper"}
    assert result.settings == released["settings"] | slope


def test_released_symmetries_unpickle_and_keep_their_function():
    twins = pickle.loads(Path("symmetries.pickle").read_bytes())
    assert set(twins) == {*jobs.SYMMETRIES, "fold"}
    model, x = jobs.build("cnn"), torch.randn(5, 3, 4, 4)
    for twin in twins.values():
        torch.testing.assert_close(twin(x), model(x), rtol=1e-4, atol=1e-4)
