import json
import threading

import huggingface_hub
import pytest
import torch
from PIL import Image

from knowmat.cli import main
from knowmat.explain import demo


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["demo", *arguments])
    out, err = capsys.readouterr()
    assert stop.value.code == 0, err
    return out, err


def test_the_demo_computes_resnet18_at_the_photograph(hub, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record = json.loads(run(capsys, "--json")[0])
    assert record["shape"] == [1000, 150_529]
    assert record["residual"] < 1e-4
    assert "military uniform" in [entry["name"] for entry in record["classes"]]
    assert Image.open("knowmat-demo.png").width > 1000


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
def test_without_the_hub_it_says_so_and_trains_a_network(capsys, tmp_path, monkeypatch, fault):
    over = threading.Event()

    def unreachable(*_, **__):
        if fault == "hangs":
            over.wait()
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(demo, "_PATIENCE_SECONDS", 0.1)
    state = torch.get_rng_state()
    out, err = run(capsys, "-o", str(tmp_path / "shapes.png"))
    over.set()
    assert "cannot be reached" in err
    lines = [line.split() for line in out.splitlines()]
    assert (
        lines[lines.index(["class", "name", "logit", "=", "input", "+", "bias"]) + 1][1] == "cross"
    )
    assert (tmp_path / "shapes.png").exists()
    assert torch.equal(state, torch.get_rng_state())
