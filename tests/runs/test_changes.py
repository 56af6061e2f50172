"""Resuming after the model's code, the labels, the names or the list of inputs has changed."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import knowmat as km
from tests.stores import snapshot

NET = """
from torch import nn
from gate_of_net import gate

class Net(nn.Linear):
    def forward(self, x):
        return gate(super().forward(x))

def build():
    return Net(2, 3)
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run():
    model = nn.Linear(2, 3)

    def run(rows, **options):
        Path("t.csv").write_text("\n".join(["a,b,label", *rows.split()]))
        return km.compute(model, "t.csv", "out", **options)

    return run


def labels(store):
    return [matrix.provenance.get("label") for matrix in store.values()]


@pytest.mark.parametrize("options", [{}, {"half": True}, {"group": [0, 1]}, {"rule": "tangent"}])
def test_a_function_spelled_another_way_is_refused_where_the_matrix_changes(options):
    def run(gate, x):
        sys.modules.pop("gate_of_net", None)
        Path("gate_of_net.py").write_text(f"def gate(z): return {gate}")
        return km.compute("net.py:build", x, "out", **{"rule": "paper"} | options)

    Path("net.py").write_text(NET)
    x = torch.randn(6, 2)
    run("z.sigmoid()", x[:4])
    assert len(run("(z * 1).sigmoid()", x[:5])) == 5
    if "rule" in options:
        assert len(run("((z / 2).tanh() + 1) / 2", x)) == 6
        return
    before = snapshot(Path("out"))
    with pytest.raises(km.StoreError, match="same outputs, but another matrix"):
        run("((z / 2).tanh() + 1) / 2", x)
    assert snapshot(Path("out")) == before


def test_corrected_labels_are_updated_with_nothing_computed_again(run, capsys):
    run("1,2,0 3,5,1 5,1,2")
    before = snapshot(Path("out/matrices"))
    assert labels(run("1,2,2 3,5,1 5,1,")) == [2, 1, None]
    assert "Updated 2 labels" in capsys.readouterr().err
    run("1,2,0 3,5,1 5,1,cat")
    journals = sorted(Path("out/index").iterdir(), key=os.path.getmtime)
    for time, journal in enumerate(reversed(journals)):  # As copying a store may leave them.
        os.utime(journal, (time, time))
    assert labels(km.open_store("out")) == [0, 1, "cat"]
    assert snapshot(Path("out/matrices")) == before


def test_a_data_sets_corrected_labels_are_updated():
    model, x = nn.Linear(2, 3), torch.randn(2, 2)
    for y in ([0, 1], [2, 1]):
        assert labels(km.compute(model, TensorDataset(x, torch.tensor(y)), "out")) == y


def test_a_finished_row_that_was_emptied_is_reported(run):
    run("1,2,0 3,5,1 5,1,2")
    with pytest.raises(km.KnowmatError, match=r"t\.csv\[1\]: Line 3 .* keeps the matrix"):
        run("1,2,0 ,,1 5,1,2 7,7,0")
    assert len(km.open_store("out")) == 4
    with pytest.warns(RuntimeWarning, match=r"'t\.csv\[3\]', which is now empty or gone"):
        run("1,2,0 3,5,1 5,1,2 ,,")


def test_failures_of_inputs_that_are_left_out_can_be_cleared(run):
    with pytest.raises(km.KnowmatError, match=r"inputs failed(.|\n)*t\.csv\[1\]"):
        run("1,2,0 3,,1 5,,2")
    assert len(run("1,2,0").failures) == 2
    with pytest.raises(km.KnowmatError, match=r"inputs failed(.|\n)*t\.csv\[1\]"):
        run("1,2,0 3,,1", clear_failures=True)
    assert list(km.open_store("out").failures) == ["t.csv[1]"]
    store = run("1,2,0", clear_failures=True)
    assert (store.failures, store.pending) == ({}, 0)
    with pytest.raises(km.KnowmatError, match=r"inputs failed(.|\n)*t\.csv\[1\]"):
        run("1,2,0 3,,1")
    assert list(km.open_store("out").failures) == ["t.csv[1]"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_count_takes_the_first_inputs_and_a_larger_one_resumes(run):
    rows = "1,2,0 3,5,1 5,1,2"
    store = run(rows, count=2)
    assert (list(store), store.pending) == (["t.csv[0]", "t.csv[1]"], 0)
    before = snapshot(Path("out/matrices"))
    assert len(run(rows, count=9)) == len(run(rows, count=1)) == 3
    assert before.items() < snapshot(Path("out/matrices")).items()
    with pytest.raises(km.InvalidInput, match="count"):
        run(rows, count=0)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("names.txt", "\ufeffcat\r\ndög \r\nsea lion\r\n\r\n"),
        ("names.json", '["cat", "dög", "sea lion"]'),
        ("names.json", '{"2": ["n3", "sea lion"], "0": ["n1", "cat"], "1": ["n2", "dög"]}'),
        ("names.json", '{"dög": 1, "cat": 0, "sea lion": 2}'),
    ],
)
def test_names_reach_finished_matrices_and_new_ones(run, file, content):
    Path(file).write_bytes(content.encode())
    run("1,2,0")
    for matrix in run("1,2,0 3,5,1", names=file).values():
        assert matrix.provenance["class_names"] == {"0": "cat", "1": "dög", "2": "sea lion"}


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a", "b"], "2 names, .* 3 outputs"), (["a", "", "c"], "Name 2"), ("no.txt", "Cannot read")],
)
def test_names_that_do_not_fit_are_refused_before_anything_is_written(run, names, message):
    with pytest.raises(km.InvalidInput, match=message):
        run("1,2,0", names=names)
    assert not Path("out").exists()


def test_the_classes_in_an_npz_name_the_outputs_of_a_model_that_has_as_many():
    np.savez("a.npz", x=np.ones((1, 2), "float32"), y=[1], classes=["cat", "dog"])
    about = km.compute(nn.Linear(2, 2), "a.npz", "two")["a.npz[0]"].provenance
    assert (about["label"], about["class_names"]) == (1, {"0": "cat", "1": "dog"})
    assert not km.compute(nn.Linear(2, 3), "a.npz", "three")["a.npz[0]"].provenance["class_names"]
