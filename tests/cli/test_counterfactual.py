import json
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

from knowmat import InvalidInput
from knowmat.cli import main
from knowmat.core.classes import named_class

MODELS = """
import torch
from torch import nn

def cnn():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    model[3].weight.data *= 10
    return model

def linear():
    model = nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.tensor([[1, 0], [0, 2]]), "bias": torch.zeros(2)})
    return model
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(MODELS)
    (tmp_path / "t.csv").write_text("age,$\\bad{$\x1b[2J\n9,0\n3,1\n")
    (tmp_path / "t.txt").write_text("words")
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save("photo.png")

    def command(line, code=0):
        with pytest.raises(SystemExit) as stop:
            main(["counterfactual", *line.split()])
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        return err if code else out

    return command


def test_an_image_is_changed_in_pixel_units_drawn_and_saved(run):
    model = runpy.run_path("m.py")["cnn"]()
    before = torch.tensor(np.array(Image.open("photo.png"))).permute(2, 0, 1)[None] / 255
    logits = model((before - 0.5) / 0.25)[0]
    source, target = int(logits.argmax()), int(logits.argmin())
    line = f"m.py:cnn photo.png --target {target} --mean 0.5 --std 0.25 --max-change 64/255"
    record = json.loads(run(f"{line} --json --save after.npy"))
    after = torch.from_numpy(np.load("after.npy"))
    logits = model((after - 0.5) / 0.25)[0].tolist()
    assert record["flipped"] and record["source"] == source and logits[target] > logits[source]
    assert record["classes"][1]["after"] == pytest.approx(logits[target], abs=1e-5)
    assert record["l1"] == pytest.approx(float((after - before).abs().sum()))
    assert record["linf"] <= 64 / 255 and after.min() >= 0 and after.max() <= 1
    assert Image.open("knowmat-counterfactual.png").width > 900


def test_a_row_of_a_table_lists_what_changed(run):
    text = run("m.py:linear t.csv --index 1 --target 1 --regions one -o row.svg")
    assert "Flipped: class 1 is now above class 0." in text
    assert "1 of 2 values changed" in text and "stays in" in text
    assert text.splitlines()[-1].split()[1:] == ["1", "1.55", "+0.55"]
    assert "\x1b" not in text


def test_a_failed_search_says_so(run):
    assert "Not flipped" in run("m.py:linear t.csv --index 0 --target 1 --max-change 0.1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("t.csv --target 1", "--index"),
        ("t.csv --target 1 --index 2", "--index"),
        ("t.csv --target 0 --index 0", "already predicts"),
        ("t.csv --target cat --index 0", "no class"),
        ("t.csv --target 1 --max-change 1/0", "8/255"),
        ("t.csv --target 1 -o m.py", ".png"),
        ("t.csv --target 1 --save m.py", ".npy"),
        ("photo.png --target 1 -o photo.png", "overwrite"),
        ("photo.png --target 1 --max-change 8", "write --max-change 8/255"),
        ("t.txt --target 1", "is a text"),
    ],
)
def test_bad_requests_are_refused(run, line, message):
    assert message in run(f"m.py:linear {line}", code=1)


def test_a_target_can_be_named():
    names = ["tabby, tabby cat", "tiger cat", "crane", "crane"]
    assert [named_class(text, names) for text in ("Tabby", "tabby cat", "3")] == [0, 0, 3]
    with pytest.raises(InvalidInput, match=r"several.*2 \(crane\); 3"):
        named_class("crane", names)
    with pytest.raises(InvalidInput, match=r"no class.*1 \(tiger cat\)"):
        named_class("cat", names)
