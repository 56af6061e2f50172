from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import knowmat as km
from knowmat.store import inside_file
from tests.support import maps_by_depth, randomised, relative

FIXTURE = Path(__file__).with_name("format-1") / "inside.safetensors"


def network():
    layers = [nn.Conv2d(3, 4, 3, 1, 1), nn.ReLU(), nn.Conv2d(4, 4, 3, 2, 1), nn.GELU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)]
    return randomised(nn.Sequential(*layers, *head))


def assert_same_inside(stored, traced):
    assert relative(stored.heatmap(), traced.heatmap()) < 1e-5
    torch.testing.assert_close(stored.biases(), traced.biases())
    for ours, theirs in zip(maps_by_depth(stored).maps, maps_by_depth(traced).maps, strict=True):
        assert ours.name == theirs.name
        torch.testing.assert_close(ours.centres, theirs.centres)
        torch.testing.assert_close((ours.cells, ours.unplaced), (theirs.cells, theirs.unplaced))


@pytest.mark.parametrize("held", [0, 1 << 20])
def test_a_saved_inside_answers_with_no_model_and_can_be_saved_again(tmp_path, monkeypatch, held):
    monkeypatch.setattr(inside_file, "_HELD_CELLS", held)
    matrix = km.matrix(network(), torch.rand(1, 3, 8, 6), classes=[4, 1])
    matrix.save(tmp_path / "a", inside=True)
    km.load(tmp_path / "a").save(tmp_path / "b", inside=True)
    again = km.load(tmp_path / "b")
    assert_same_inside(again, matrix)
    assert relative(again.heatmap([1]), matrix.heatmap([1])) < 1e-5
    assert relative(again.dense(), matrix.dense()) < 1e-6


def test_a_model_with_no_bias_and_no_positions(tmp_path):
    matrix = km.matrix(nn.Linear(3, 2, bias=False).double(), torch.rand(3).double())
    matrix.save(tmp_path / "a", inside=True)
    assert_same_inside(km.load(tmp_path / "a"), matrix)


def test_without_inside_none_is_written_or_made_up(tmp_path):
    km.matrix(network(), torch.rand(1, 3, 8, 8)).save(tmp_path / "a")
    assert not [name for name in load_file(tmp_path / "a") if "inside" in name]
    with pytest.raises(km.InvalidInput, match=r"Make it again with knowmat\.matrix"):
        km.load(tmp_path / "a").save(tmp_path / "b", inside=True)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("options", [{}, {"half": True}, {"group": "patch", "patch": 4}])
def test_a_store_keeps_each_inputs_inside(tmp_path, options):
    model, batch = network(), torch.rand(3, 3, 8, 8)
    km.compute(model, batch[:2], tmp_path, inside=True, progress=False, **options)
    store = km.compute(model, batch, tmp_path, inside=True, progress=False, **options)
    for stored, x in zip(store.values(), batch, strict=True):
        assert_same_inside(stored, km.matrix(model, x[None]))


@pytest.mark.parametrize(("first", "message"), [(True, "with --inside"), (False, "without --in")])
def test_a_store_resumes_only_with_the_same_setting(tmp_path, first, message):
    model, batch = network(), torch.rand(2, 3, 8, 8)
    km.compute(model, batch[:1], tmp_path, inside=first, progress=False)
    with pytest.raises(km.StoreError, match=message):
        km.compute(model, batch, tmp_path, inside=not first, progress=False)
    assert len(km.open_store(tmp_path)) == 1


def test_a_file_of_format_1_with_its_inside_still_opens():
    matrix = km.load(FIXTURE)
    maps, biases = maps_by_depth(matrix).maps, matrix.biases()
    assert [(m.name, m.cells.shape[1:]) for m in maps] == [
        ("input", (8, 6)),
        ("1", (8, 6)),
        ("3", (4, 3)),
    ]
    torch.testing.assert_close(maps[0].cells, matrix.grouped("pixel")[:, :-1].view(2, 8, 6))
    torch.testing.assert_close(maps[-1].total + biases["6"], matrix.logits)
    torch.testing.assert_close(sum(biases.values()), matrix.bias)
    assert matrix.heatmap().shape == (2, 8, 6)
