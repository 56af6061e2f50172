"""What release d32ddfa stored of networks with a sigmoid opens, and resumes with its own slope."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import knowmat as km
from knowmat.cli import main
from knowmat.report import study
from knowmat.store.tensor_file import TensorFile
from tests.promises import smooth_jobs as jobs
from tests.stores import snapshot


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_released_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))
    monkeypatch.setitem(study.TEMPLATES.filters, "picture", lambda block: "")  # Figures are slow.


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


def slope_of(name):
    return {"hybrid": "paper-hybrid", "tangent": "tangent"}.get(name, "paper")


def released_rows(name):
    return json.loads(Path("smooth-expected.json").read_text())[name]


@pytest.mark.parametrize("name", jobs.FILES)
def test_a_released_file_opens_whole(name):
    matrix = km.load(f"files/{name}.safetensors")
    assert_as_released(name, "file", matrix)
    assert matrix.rule == slope_of(name)
    assert_as_released(name, "file", jobs.FILES[name](rule=matrix.rule))
    matrix.save("again.safetensors")
    assert km.load("again.safetensors").rule == matrix.rule


@pytest.mark.parametrize("name", jobs.STORES)
def test_a_half_finished_store_opens_whole_and_resumes(name, capsys):
    folder = Path("stores", name)
    before = snapshot(folder / "matrices")
    assert len(km.open_store(folder)) == len(jobs.STORES[name](folder, 2)) == 2
    assert snapshot(folder / "matrices") == before

    store = jobs.STORES[name](folder, 3)
    after = snapshot(folder / "matrices")
    assert before.items() < after.items() and (len(store), len(after)) == (3, len(before) + 1)
    assert f"resumes with rule {slope_of(name)}," in capsys.readouterr().err
    assert store.settings["rule"] == slope_of(name)
    for key, matrix in store.items():
        assert matrix.rule == slope_of(name)
        assert_as_released(name, key, matrix)


@pytest.mark.parametrize("path", ["stores/sigmoid", "files/sigmoid.safetensors"])
def test_show_names_the_slope(path, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["show", path])
    shown = capsys.readouterr().out
    assert "rule paper" in shown and "f(z)/z" in shown


def test_a_released_store_resumes_under_its_rules_new_name_and_no_other():
    with pytest.raises(km.StoreError, match='rule: was "paper", now "tangent"'):
        jobs.STORES["sigmoid"]("stores/sigmoid", 3, rule="tangent")
    assert len(jobs.STORES["sigmoid"]("stores/sigmoid", 3, rule="paper")) == 3


def test_a_released_store_that_lost_its_manifest_keeps_its_slope():
    manifest = Path("stores/sigmoid/knowmat.json")
    released = manifest.read_text()
    for _ in range(2):  # Then it holds files of both formats.
        manifest.unlink()
        for key, matrix in jobs.STORES["sigmoid"](manifest.parent, 3).items():
            assert_as_released("sigmoid", key, matrix)
        assert manifest.read_text() == released


@pytest.mark.parametrize("rule", ["chord", "paper"])
def test_released_matrices_do_not_pass_for_those_of_a_new_store(rule):
    store = jobs.STORES["sigmoid"]("new", 1, rule=rule)
    assert store.settings["rule"] == store["0.png"].rule == rule
    shutil.copytree("stores/sigmoid/matrices", "new/matrices", dirs_exist_ok=True)
    with pytest.raises(km.StoreError, match="other settings"):
        jobs.STORES["sigmoid"]("new", 3, rule=rule)


@pytest.mark.parametrize("name", jobs.HALF_STUDIES)
def test_a_half_finished_study_resumes(name, capsys):
    folder = Path("studies", f"half-{name}")
    before = snapshot(folder)
    result = jobs.HALF_STUDIES[name](folder)
    assert before.items() < snapshot(folder).items()
    assert not result.failed
    assert_same_rows(result.samples, released_rows(name))
    assert result.settings["rule"] == "paper"
    assert "resumes with rule paper" in capsys.readouterr().err
    assert "follow rule paper" in (folder / "report.html").read_text("utf-8")


def test_released_attacks_serve_a_new_study_and_their_distances_do_not(monkeypatch):
    job, pairs = jobs.HALF_STUDIES["coherence"], "studies/half-coherence/pairs"
    fresh, calls, run = job(None), [], km.attacks.run
    monkeypatch.setattr(km.attacks, "run", lambda *a, **k: calls.append(a[0]) or run(*a, **k))
    result = job("new", pairs=pairs)
    # The first shard had both inputs' FGSM.
    assert [attack.__name__ for attack in calls] == ["brighten"] * 2
    assert result.settings["rule"] == "chord"
    assert_same_rows(result.samples, fresh.samples)
    assert result.samples[0]["d_matrix"] != pytest.approx(
        released_rows("coherence")[0]["d_matrix"], rel=0.01
    )


def test_a_released_study_is_checked_by_the_numbers_that_it_kept(monkeypatch):
    job, folder = jobs.HALF_STUDIES["coherence"], Path("studies/half-coherence")
    brighten = jobs.defined("brighten")
    job(folder, attacks=["fgsm", brighten])
    for path in (folder / "pairs" / "tasks").iterdir():  # As format 1, which kept no operations.
        if TensorFile(path, None, "").content["name"].startswith(("operations ", "attack ")):
            path.unlink()
    monkeypatch.setitem(brighten.__globals__, "STEP", 0.25)
    with pytest.raises(km.StoreError, match="another attack called brighten"):
        job(folder, attacks=["fgsm", brighten])


@pytest.mark.parametrize("name", jobs.HALF_STUDIES)
def test_a_released_study_notices_an_edit_that_spares_its_first_input(name, monkeypatch):
    folder = Path("studies", f"half-{name}")
    notes = (TensorFile(path, None, "") for path in folder.rglob("*.safetensors"))
    first = next(file.read("0") for file in notes if file.content["stage"] == "notes")
    forward = torch.nn.Sequential.forward
    edited = lambda self, x: forward(self, x) * (1 + (x - first).abs().mean())  # noqa: E731
    monkeypatch.setattr(torch.nn.Sequential, "forward", edited)
    with pytest.raises(km.StoreError, match=r"another model .* 'held-out\.npy\[\d+\]'"):
        jobs.HALF_STUDIES[name](folder)


def test_a_detection_folder_with_every_representation_resumes():
    folder = Path("studies", "every-representation")

    def scores():
        return pd.read_csv(folder / "samples.csv")

    released, before = scores(), snapshot(folder / "tasks")
    assert not jobs.DETECTION(folder).failed
    assert snapshot(folder / "tasks") == before
    # The detectors are fitted again, so the last digits follow the processor.
    pd.testing.assert_frame_equal(scores(), released, rtol=1e-6)

    # Those that depend on the slope are computed with the one that the others had.
    for path in before:
        if TensorFile(path, None, "").content["name"].startswith(("matrix", "biases", "entry")):
            path.unlink()
    result = jobs.DETECTION(folder)
    assert result.settings["rule"] == "paper"
    found = pd.DataFrame(result.samples)
    assert found["entry_count_eps=0.01"].tolist() == released["entry_count_eps=0.01"].tolist()
    # One training input has a z so near 0 that f(z)/z sets the detectors' unit of length. The
    # third digit of that z follows the processor, so distances are compared in their own mean.
    for column in "matrix_knn", "biases_knn":
        new, old = (own[column] / own[column].mean() for own in (found, released))
        np.testing.assert_allclose(new, old, rtol=1e-4)
