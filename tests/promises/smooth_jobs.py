"""The jobs that release d32ddfa added to format-1/, most of them on networks with a sigmoid.

It wrote them with `python -m tests.promises.smooth_jobs FOLDER`, into a copy of what `jobs.py` had
left. They are never written again. The expected numbers are that release's, for finished runs.
"""

import json
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import knowmat as km
from knowmat.runs.runner import Unfinished
from tests.promises.jobs import IMAGES, pictures

MODELS = """import runpy

import torch
from torch import nn

filled = runpy.run_path("models.py")["filled"]
STEP = 0.125


def cnn():
    layers = nn.Conv2d(3, 3, 3), nn.Sigmoid(), nn.Flatten()
    return filled(nn.Sequential(*layers, nn.Linear(12, 6), nn.ReLU(), nn.Linear(6, 3)))


def mlp():
    return filled(nn.Sequential(nn.Flatten(), nn.Linear(48, 5), nn.Sigmoid(), nn.Linear(5, 3)))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(3, 2), nn.Linear(2, 2)

    def forward(self, a, b):
        return (self.left(a) + self.right(b)).sigmoid()


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(7, 4), nn.Linear(4, 12), nn.Linear(4, 3)

    def forward(self, ids):
        x = self.words(ids)
        q, k, v = self.mix(x).chunk(3, -1)
        return self.head((x + torch.softmax(q @ k.mT, -1) @ v).sigmoid())


def pair():
    return filled(Pair())


def attending():
    return filled(Attending())


def brighten(model, pixels, labels):
    return (pixels + STEP).clamp(0, 1)
"""
CNN, MLP = "smooth.py:cnn", "smooth.py:mlp"
IDS = torch.tensor([[1, 4, 2], [6, 0, 3], [5, 5, 1]])
PAIR = torch.arange(9.0).view(3, 3) / 4 - 0.875, torch.arange(6.0).view(3, 2) / 8 + 0.25


def defined(name):
    return runpy.run_path("smooth.py")[name]


def _store(model, inputs, **options):
    """A job that stores the first `count` of three inputs."""

    def job(out, count, **changes):
        own = model if ":" in model else defined(model)()
        return km.compute(own, inputs, out, count=count, **options | changes)

    return job


STORES = {
    "sigmoid": _store(CNN, pictures(3), **IMAGES),
    "inside": _store(CNN, pictures(3), inside=True, **IMAGES),
    "several": _store("pair", PAIR),
    "held": _store("pair", {"a": PAIR[0], "b": PAIR[1]}, hold=["b"]),
    "ids": _store("smooth.py:attending", IDS, at=-1),
    "hybrid": _store("smooth.py:attending", IDS, at=-1, rule="hybrid"),
}


def _matrix(name, x, **options):
    return lambda **changes: km.matrix(defined(name)(), x, **options | changes)


_IMAGE = torch.linspace(-1, 1, 48).view(1, 3, 4, 4)
FILES = {
    "sigmoid": _matrix("cnn", _IMAGE),
    "inside": _matrix("cnn", _IMAGE, classes=[2, 0]),
    "tangent": _matrix("cnn", _IMAGE, rule="tangent"),
    "several": _matrix("pair", (PAIR[0][:1], PAIR[1][:1])),
    "ids": _matrix("attending", IDS[:1], at=-1),
    "hybrid": _matrix("attending", IDS[:1], at=-1, rule="hybrid"),
}


def _study(name, models, inputs, **options):
    def job(out, **changes):
        given = IMAGES | options | {"out": out, "layout": "NHWC"} | changes
        if name == "coherence":
            given.setdefault("attacks", ["fgsm", defined("brighten")])
        return getattr(km.studies, name)(models, inputs, **given)

    return job


# The first of two shards has run.
HALF_STUDIES = {
    "coherence": _study("coherence", CNN, "held-out.npy", count=2, rtol=0),
    "architectures": _study("architectures", [CNN, MLP], "held-out.npy", count=4),
    "invariance": _study("invariance", CNN, "held-out.npy", count=4, draws=1, attack="fgsm"),
}
DETECTION = _study(
    "detection", MLP, "held-out.npy", train="train.npy", attacks=["fgsm:eps=0.5"], count=24
)


def numbers_of(matrix, inside):
    """name -> array, for all that a file keeps of a matrix."""
    found = {"dense": matrix.dense(), "logits": matrix.logits, "input": matrix.input}
    if inside:
        found |= {"heatmap": matrix.heatmap(), "biases": torch.stack([*matrix.biases().values()])}
    return {name: tensor.numpy() for name, tensor in found.items()}


def _write(scratch):
    Path("smooth.py").write_text(MODELS)
    Path("files").mkdir()
    expected = {}

    def expect(name, key, matrix):
        found = numbers_of(matrix, name == "inside")
        expected.update({f"{name} {key} {part}": array for part, array in found.items()})

    for name, job in FILES.items():
        job().save(f"files/{name}.safetensors", inside=name == "inside")
        expect(name, "file", job())
    for name, job in STORES.items():
        job(f"stores/{name}", 2)
        for key, matrix in job(scratch / name, 3).items():
            expect(name, key, matrix)
    np.savez_compressed("smooth-expected.npz", **expected)
    for name, job in HALF_STUDIES.items():
        with suppress(Unfinished):
            job(f"studies/half-{name}", shard="0/2")
    samples = {name: job(None).samples for name, job in HALF_STUDIES.items()}
    Path("smooth-expected.json").write_text(json.dumps(samples))
    DETECTION("studies/every-representation")
    Path("studies/every-representation/report.html").unlink()  # Large, and never read back.


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    _write(Path("..", "scratch"))
