"""What is kept in format-3/ opens and resumes: matrices and stores with a baseline.

`python -m tests.promises.test_format_3 FOLDER` wrote it, in a copy of format-1/ for the models and
the inputs. It is never written again.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import knowmat as km
from tests.promises import smooth_jobs as jobs
from tests.stores import secant_matrix, snapshot

BACKGROUND = torch.arange(96.0).cos().view(2, 3, 4, 4)
STORES = {
    "background": {"baseline": "pictures"},
    "grouped": {"baseline": 0.5, "group": "pixel"},
}


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_released_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))
    shutil.copytree(Path(__file__).with_name("format-3"), "format-3")


@pytest.mark.parametrize("count", [1, 2])
def test_a_file_opens(count):
    matrix = km.load(f"format-3/from-{count}.safetensors")
    expected = secant_matrix(jobs.defined("cnn")(), matrix.input, BACKGROUND[:count]).float()
    assert matrix.rule == "secant"
    torch.testing.assert_close(matrix.baseline, BACKGROUND[:count])
    torch.testing.assert_close(matrix.dense(), expected)
    torch.testing.assert_close(matrix.heatmap().sum((1, 2)), expected[:, :-1].sum(1))


def test_a_file_with_ids_opens():
    matrix = km.load("format-3/ids.safetensors")
    logits = jobs.defined("attending")()(jobs.IDS[:2])[:, -1]
    assert matrix.baseline.tolist() == jobs.IDS[1:2].tolist()
    torch.testing.assert_close(matrix.dense()[:, :-1].sum(1), logits[0] - logits[1])


@pytest.mark.parametrize("name", STORES)
def test_a_store_resumes(name):
    folder = Path("format-3", name)
    before = snapshot(folder / "matrices")
    store = jobs.STORES["sigmoid"](folder, 3, **STORES[name])
    assert before.items() < snapshot(folder / "matrices").items()
    assert len(snapshot(folder / "matrices")) == len(before) + 1
    x = torch.cat([matrix.input for matrix in jobs.STORES["sigmoid"]("plain", 3).values()])
    start = x if name == "background" else torch.full_like(x[:1], 0.5)
    for matrix, one in zip(store.values(), x.split(1), strict=True):
        expected = secant_matrix(jobs.defined("cnn")(), one, start).float()
        if name == "grouped":
            expected = torch.column_stack([expected[:, :-1].view(3, 3, 16).sum(1), expected[:, -1]])
        torch.testing.assert_close(matrix.dense(), expected)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for count in (1, 2):
        made = jobs.FILES["sigmoid"](baseline=BACKGROUND[:count])
        made.save(f"format-3/from-{count}.safetensors", inside=True)
    jobs.FILES["ids"](baseline=jobs.IDS[1:2]).save("format-3/ids.safetensors")
    for name, options in STORES.items():
        jobs.STORES["sigmoid"](f"format-3/{name}", 2, **options)
