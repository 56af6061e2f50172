import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import knowmat as km
from knowmat.cli import main


@pytest.fixture
def show(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["show", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        return err if code else out

    return run


@pytest.fixture
def table(tmp_path):
    """A store of three rows of a table, and a fourth that failed."""
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.tensor([[1, -2], [3, 4]]), "bias": torch.tensor([5, 0])})
    (tmp_path / "t.csv").write_text("[red]a,b\x1b[2J,label\n1,1,1\n1,-1,0\n2,3,1\n1,,0\n")
    with pytest.raises(km.KnowmatError, match=r"t\.csv\[3\]"):
        km.compute(layer, tmp_path / "t.csv", tmp_path / "out", progress=False)
    return tmp_path / "out"


def cells(text):
    return [line.split() for line in text.splitlines()]


def test_a_store_is_listed_with_its_failures(show, table):
    text = show(table)
    assert "3 finished, 1 failed" in text
    assert ["t.csv[1]", "0", "0", "class", "0", "8.00", "3.00", "5.00"] in [
        c[:8] for c in cells(text)
    ]
    assert "Failed: t.csv[3]: Line 5" in text
    assert "first 2 of 3" in show(table, "--limit", 2)


def test_one_input_is_shown_column_by_column_as_plain_text(show, table):
    lines = cells(show(table, "t.csv[2]", "--classes", "1", "--against", "0"))
    assert lines[-3:] == [["[red]a", "4.00"], ["b\\x1b[2J", "18.00"], ["bias", "−5.00"]]


def test_json_holds_the_contributions(show, table):
    record = json.loads(show(table, "*[1]", "--json"))
    assert (record["count"], list(record["failures"])) == (3, ["t.csv[3]"])
    (matrix,) = record["matrices"]
    assert matrix["classes"][0] == {
        "class": 0,
        "name": "class 0",
        "logit": 8,
        "input": 3,
        "bias": 5,
        "contributions": [1, 2],
    }


def test_a_file_is_drawn_with_no_model(show, tmp_path):
    km.matrix(nn.Flatten(), torch.rand(1, 3, 4, 4)).save("m.safetensors")
    assert "48 × 49" in show("m.safetensors", "-o", "new/m.png", "--html", "m.html")
    assert np.asarray(Image.open("new/m.png")).std() > 10
    assert (tmp_path / "m.html").read_text("utf-8").count('"isLabel"') == 5
    assert json.loads(show("m.safetensors", "--json"))["shape"] == [48, 49]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "nothing"),
        (["."], "compute"),
        (["t.csv"], "t.csv"),
        (["out", "other"], "no matrix named 'other'"),
        (["out", "data/t.csv[1]"], "Did you mean 't.csv[1]'?"),
        (["out/knowmat.json"], "Give the folder"),
        (["out", "t.csv[3]"], "Line 5"),
        (["out", "--classes", "cat"], "names of this model's outputs are not known"),
        (["out", "--classes", "top"], "--classes"),
        (["out", "--classes", "7"], "has no row for class 7"),
        (["out", "-o", "t.csv"], ".png"),
        (["out", "--html", "t.csv"], ".html"),
    ],
)
def test_a_mistake_gives_one_message_and_overwrites_nothing(show, table, arguments, message):
    before = (table.parent / "t.csv").read_bytes()
    error = show(*arguments, code=1)
    assert message in error
    assert error.count("\n") == 1
    assert (table.parent / "t.csv").read_bytes() == before
