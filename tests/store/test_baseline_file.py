"""A matrix that is measured from a baseline, in a file."""

import pytest
import torch
from safetensors import safe_open
from torch import nn

import knowmat as km
from knowmat.store.matrix_file import KIND, read_matrix, stored_size, write_matrices
from knowmat.store.tensor_file import TensorFile
from tests.stores import secant_matrix
from tests.support import randomised, relative


def network():
    # The narrow layer makes the two factors smaller than their product.
    layers = nn.Conv2d(3, 2, 3), nn.Sigmoid(), nn.Flatten(), nn.Linear(32, 3), nn.Linear(3, 12)
    return randomised(nn.Sequential(*layers)).double()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.numbers = nn.Embedding(5000, 3), nn.Linear(2, 3)

    def forward(self, ids, x):
        return (self.words(ids).sum(1) + self.numbers(x)).tanh()


def images(count):
    return torch.randn(count, 3, 6, 6, dtype=torch.float64)


def tensors(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize("count", [1, 3])
def test_a_loaded_matrix_equals_the_saved_one(tmp_path, count):
    model, x, b = network(), images(1), images(count)
    M = km.matrix(model, x, baseline=b)
    M.save(tmp_path / "m", inside=True)
    loaded, expected = km.load(tmp_path / "m"), secant_matrix(model, x, b)
    u, v = torch.randn(12).double(), torch.randn(109).double()
    assert relative(loaded.dense(), expected) < 1e-12
    assert relative(loaded @ v, expected @ v) < 1e-12
    assert relative(u @ loaded, u @ expected) < 1e-12
    assert (loaded.rule, loaded.provenance) == ("secant", M.provenance)
    assert loaded.baseline.equal(b)
    torch.testing.assert_close(loaded.heatmap(), M.heatmap())
    torch.testing.assert_close(loaded.heatmap().sum((1, 2)), expected[:, :-1].sum(1))
    torch.testing.assert_close(loaded.biases(), {"baseline": expected[:, -1]})
    assert not any("damping" in name for name in tensors(tmp_path / "m"))
    loaded.save(tmp_path / "again", inside=True)
    torch.testing.assert_close(km.load(tmp_path / "again").heatmap(), M.heatmap())
    if count > 1:
        assert loaded.plot([0])._repr_png_() == M.plot([0])._repr_png_()


@pytest.mark.parametrize("count", [1, 3])
def test_half_precision(tmp_path, count):
    model, x, b = network(), images(1), images(count)
    write_matrices(tmp_path / "m", [km.matrix(model, x, baseline=b)], half=True)
    loaded = km.load(tmp_path / "m")
    assert relative(loaded.dense(), secant_matrix(model, x, b)) < 1e-3
    error = (loaded.dense().sum(1) - loaded.logits).abs().max() / loaded.logits.abs().max()
    assert loaded.residual == pytest.approx(float(error))


@pytest.mark.parametrize("count", [1, 2])
def test_ids_beside_numbers(tmp_path, count):
    x = torch.tensor([[4999, 7, 1]]), torch.randn(1, 2)
    b = torch.tensor([[4097, 7, 0], [1, 7, 2]])[:count], torch.randn(count, 2)
    model = randomised(Mixed())
    M = km.matrix(model, x, baseline=b)
    M.save(tmp_path / "m")
    loaded = km.load(tmp_path / "m")
    torch.testing.assert_close(loaded.dense(), M.dense())
    torch.testing.assert_close(loaded.dense()[:, :-1].sum(1), model(*x)[0] - model(*b).mean(0))
    assert loaded.baseline.view(count, 5)[:, :3].equal(b[0].float())


def test_a_bundle_writes_a_shared_background_once(tmp_path):
    model, x, shared, other = network(), images(4), images(3), images(3)
    starts = [shared, shared.clone(), None, other]
    matrices = [km.matrix(model, x[i : i + 1], baseline=b) for i, b in enumerate(starts)]
    write_matrices(tmp_path / "m", matrices)
    written = tensors(tmp_path / "m")
    assert {name for name in written if "baseline" in name} == {"0.baseline", "3.baseline"}
    assert stored_size(matrices[3]) == sum(t.nbytes for n, t in written.items() if n[:2] == "3.")
    file = TensorFile(tmp_path / "m", KIND, "")
    for number, (matrix, b) in enumerate(zip(matrices, starts, strict=True)):
        loaded = read_matrix(file, number)
        torch.testing.assert_close(loaded.baseline, b)
        torch.testing.assert_close(loaded.dense(), matrix.dense())
