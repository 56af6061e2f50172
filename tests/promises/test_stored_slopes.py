"""What release d32ddfa stored of networks with a sigmoid opens, and resumes with its own slope."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import knowmat as km
from tests.promises import smooth_jobs as jobs
from tests.stores import snapshot


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_released_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))


def assert_as_released(name, key, matrix):
    with np.load("smooth-expected.npz") as expected:
        for part, found in jobs.numbers_of(matrix, name == "inside").items():
            np.testing.assert_allclose(found, expected[f"{name} {key} {part}"], 1e-4, 1e-5)


def assert_same_rows(found, expected):
    """A row may have gained columns."""
    assert len(found) == len(expected)
    for row, old in zip(found, expected, strict=True):
        for key, value in old.items():
            is_float = isinstance(value, float)
            assert row[key] == (pytest.approx(value, rel=1e-3, abs=1e-4) if is_float else value)


def released_rows(name):
    return json.loads(Path("smooth-expected.json").read_text())[name]


@pytest.mark.parametrize("name", jobs.FILES)
def test_a_released_file_opens_whole(name):
    matrix = km.load(f"files/{name}.safetensors")
    assert_as_released(name, "file", matrix)
    torch.testing.assert_close(matrix.dense().sum(1), jobs.FILES[name]().logits)


@pytest.mark.parametrize("name", jobs.STORES)
def test_a_half_finished_store_opens_whole_and_resumes(name):
    folder = Path("stores", name)
    before = snapshot(folder / "matrices")
    assert len(km.open_store(folder)) == len(jobs.STORES[name](folder, 2)) == 2
    assert snapshot(folder / "matrices") == before

    store = jobs.STORES[name](folder, 3)
    after = snapshot(folder / "matrices")
    assert before.items() < after.items() and (len(store), len(after)) == (3, len(before) + 1)
    for key, matrix in store.items():
        assert_as_released(name, key, matrix)


@pytest.mark.parametrize("name", jobs.HALF_STUDIES)
def test_a_half_finished_study_resumes(name):
    folder = Path("studies", f"half-{name}")
    before = snapshot(folder)
    result = jobs.HALF_STUDIES[name](folder)
    assert before.items() < snapshot(folder).items()
    assert not result.failed
    assert_same_rows(result.samples, released_rows(name))


def test_a_detection_folder_with_every_representation_resumes():
    folder = Path("studies", "every-representation")

    def scores():
        with open(folder / "samples.csv", newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    released, before = scores(), snapshot(folder / "tasks")
    assert not jobs.DETECTION(folder).failed
    assert snapshot(folder / "tasks") == before
    assert scores() == released
