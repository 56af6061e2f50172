import json

import pytest
from PIL import Image

import knowmat as km
from knowmat.cli import main

MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
"""


@pytest.fixture
def audit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODEL)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["audit", *arguments])
        return stop.value.code, *capsys.readouterr()

    return run


def test_the_table(audit):
    code, out, _ = audit()
    assert code == 0
    assert "Each row sums to its output" in out and "29 passed, 0 failed, 0 not checked" in out


def test_a_model_at_a_picture_as_json(audit):
    Image.new("RGB", (4, 4), "red").save("red.png")
    code, out, _ = audit("net.py:build", "red.png", "--json")
    result = json.loads(out)
    findings = {finding["name"]: finding for finding in result["findings"]}
    assert code == 0 and result["passed"] and result["model"] == "net.py:build"
    assert findings["row_sums"]["error"] < findings["row_sums"]["tolerance"] == 1e-10
    assert findings["germ"]["verdict"] == "not applicable"


def test_a_failure_sets_the_exit_status(audit, monkeypatch):
    honest = km.KnowledgeMatrix.dense
    monkeypatch.setattr(km.KnowledgeMatrix, "dense", lambda self: honest(self) * 1.001)
    code, out, _ = audit("net.py:build", "--size", "3x4x4")
    assert code == 1 and "  fail" in out


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["net.py:build"], "--size"),
        (["--size", "8"], "MODEL"),
        (["net.py:build", "a.png", "--text", "a"], "not both"),
    ],
)
def test_refusals(audit, arguments, advice):
    code, out, err = audit(*arguments)
    assert code == 1 and not out and advice in err
