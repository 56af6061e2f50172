"""What the tests of files, stores and runs share."""

import copy

import numpy as np
import torch
from torch import nn

MODEL = """
import os
import torch
from torch import nn

PASSES = []

class Net(nn.Sequential):
    def forward(self, x):
        if passes := os.environ.get("TEST_KILL_AFTER"):
            PASSES.append(None)
            if len(PASSES) > int(passes):
                os.kill(os.getpid(), 9)
        return super().forward(x)

def build():
    if log := os.environ.get("TEST_LOADS"):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
    pool = nn.MaxPool2d(2)
    return Net(nn.Conv2d(3, 4, 3), nn.ReLU(), pool, nn.Flatten(), nn.Linear(36, 6)).eval()
"""


def model_and_images(folder, count):
    """A MODEL argument for 3 × 8 × 8 inputs, and a .npy file of them."""
    (folder / "net.py").write_text(MODEL)
    np.save(folder / "x.npy", np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), "uint8"))
    return f"{folder / 'net.py'}:build", folder / "x.npy"


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def with_next_version(path):
    data = path.read_bytes()
    for form in (b'"knowmat_format":"%d"', b'"knowmat_format": %d'):
        data = data.replace(form % 3, form % 4)
    path.write_bytes(data)


def result_files(folder):
    return sorted((folder / "matrices").glob("*.safetensors"))


def snapshot(folder):
    """Changes if any file under `folder` is written again, even with the same bytes."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def assert_same(store, expected, exactly=True):
    assert list(store) == list(expected)
    tolerances = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-5, "atol": 1e-6}
    for name, matrix in expected.items():
        torch.testing.assert_close(store[name].dense(), matrix.dense(), **tolerances)
        assert store[name].provenance == matrix.provenance


def secant_matrix(model, x, background):
    """By autograd in float64, with each activation of a `Sequential` replaced by its secant."""
    model, x, matrices = copy.deepcopy(model).double(), x.double(), []
    for start in background.double().split(1):
        change = (x - start).requires_grad_()
        z, at_start = start + change, start
        for layer in model:
            before, at_start = at_start, layer(at_start)
            if isinstance(layer, nn.ReLU | nn.Sigmoid):
                slope = ((layer(z) - at_start) / (z - before)).nan_to_num().detach()
                z = at_start + slope * (z - before)
            else:
                z = layer(z)
        rows = [torch.autograd.grad(y, change, retain_graph=True)[0] * change for y in z[0]]
        matrices.append(torch.column_stack([torch.cat(rows).flatten(1), at_start[0]]))
    return torch.stack(matrices).mean(0).detach()
