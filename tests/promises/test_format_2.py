"""What is kept in format-2/ opens and resumes. Its study also pins how operations are recorded.

`python -m tests.promises.test_format_2 FOLDER` wrote it, in a copy of format-1/ for the models and
the inputs. It is never written again.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import knowmat as km
from knowmat.report import study
from knowmat.runs.runner import Unfinished
from tests.promises import smooth_jobs as jobs
from tests.stores import snapshot

STORE, STUDY = jobs.STORES["sigmoid"], jobs.HALF_STUDIES["coherence"]


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_released_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))
    monkeypatch.setitem(study.TEMPLATES.filters, "picture", lambda block: "")  # Figures are slow.
    shutil.copytree(Path(__file__).with_name("format-2"), "format-2")


def chord_matrix(x):
    """By autograd, with the sigmoid replaced by the line through (0, 1/2) and its value."""
    model, x = jobs.defined("cnn")().double(), x.double().requires_grad_()
    z = model[0](x)
    logits = model[2:](((z.sigmoid() - 0.5) / z).detach() * z + 0.5)[0]
    rows = torch.cat([torch.autograd.grad(y, x, retain_graph=True)[0] * x for y in logits])
    return torch.column_stack([rows.flatten(1), logits - rows.sum((1, 2, 3))]).detach().float()


def test_a_file_opens():
    matrix = km.load("format-2/matrix.safetensors")
    assert matrix.rule == "chord"
    torch.testing.assert_close(matrix.dense(), chord_matrix(matrix.input))


def test_a_store_resumes():
    folder = Path("format-2/store")
    before = snapshot(folder)
    del before[folder / "operations.safetensors"]  # Another version of PyTorch may replace it.
    store = STORE(folder, 2)
    assert before.items() < snapshot(folder).items()
    assert (len(store), store.settings["rule"]) == (2, "chord")
    for matrix in store.values():
        torch.testing.assert_close(matrix.dense(), chord_matrix(matrix.input))


def test_a_store_with_files_of_two_formats_resumes_without_its_manifest():
    folder = Path("format-2/store")
    written = (folder / "knowmat.json").read_text()
    STORE(folder, 2)
    (folder / "knowmat.json").unlink()
    before = snapshot(folder / "matrices")
    assert len(STORE(folder, 3)) == 3
    assert before.items() < snapshot(folder / "matrices").items()
    assert (folder / "knowmat.json").read_text() == written


def test_a_study_resumes():
    folder = Path("format-2/study")
    before = snapshot(folder)
    result = STUDY(folder)
    assert before.items() < snapshot(folder).items()
    assert (len(result.samples), result.settings["rule"]) == (4, "chord")
    fresh = [row["d_matrix"] for row in STUDY(None).samples]
    assert [row["d_matrix"] for row in result.samples] == pytest.approx(fresh, rel=1e-4)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    jobs.FILES["sigmoid"]().save("format-2/matrix.safetensors")
    STORE("format-2/store", 1)
    with suppress(Unfinished):
        STUDY("format-2/study", shard="0/2")
