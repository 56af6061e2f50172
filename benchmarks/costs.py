"""Start-up, `max_memory` and scaling: `python -m benchmarks.costs [PART]...`."""

import os
import subprocess
import sys
import tempfile
from statistics import median

import torch
import torchvision

import knowmat as km
from benchmarks import models
from benchmarks.measure import measure, run_parts
from tests.support import randomised

CPU = torch.device("cpu")
KERNELS = """
import time, torch, knowmat as km
from torch import nn
model = nn.Sequential(
    nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.GroupNorm(1, 4), nn.Flatten(), nn.Linear(64, 200)
)
x = torch.randn(1, 3, 10, 10)
km.matrix(model, x, backend="dense").dense()
start = time.perf_counter()
km.matrix(model, x, backend="live").dense()
print(time.perf_counter() - start)
"""
IMPORT = """
import time, torch
start = time.perf_counter()
from knowmat import matrix
print(time.perf_counter() - start)
"""


def seconds(call, repeats: int = 5) -> float:
    return median(measure(call, CPU).seconds for _ in range(repeats))


def in_new_process(code: str, **environment: str) -> float:
    return float(
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    )


def start() -> None:
    print(f"importing knowmat.matrix after torch: {in_new_process(IMPORT):.2f} s")
    with tempfile.TemporaryDirectory() as cache:
        for label in ("compiling the kernels", "loading them from the cache"):
            print(f"{label}: {in_new_process(KERNELS, NUMBA_CACHE_DIR=cache):.2f} s")


def memory() -> None:
    for name, rows, limits in (("resnet18", 1000, (100, 200)), ("resnet50", 64, (150, 300, 600))):
        model, (x,) = models.load(name, 1)
        for backend in ("dense", "auto"):
            km.matrix(model, x, range(16), backend=backend).dense()
            for limit in limits:
                options = range(16 if backend == "dense" else rows), "chord", backend, limit * 10**6
                found = measure(
                    lambda m=model, x=x, o=options: km.matrix(m, x, *o).dense(), CPU, True
                )
                print(
                    f"{name}, {backend}, max_memory {limit} MB: "
                    f"peak {found.peak / 1e6:.0f} MB, {found.seconds:.1f} s"
                )


def scaling() -> None:
    def case(rows: int = 64, side: int = 112, blocks: int = 2) -> float:
        # The wide head keeps the cut out of it, which would make many rows cheaper than linear.
        network = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [blocks] * 4)
        model, x = randomised(network, (3, 64, 64)), torch.randn(1, 3, side, side)
        return seconds(lambda: km.matrix(model, x, range(rows), backend="live").dense(), 2)

    case()
    base = case()
    print(f"64 rows, 112 × 112 pixels, 8 residual blocks: {base:.2f} s")
    for label, change in (
        ("rows", {"rows": 640}),
        ("pixels", {"side": 354}),
        ("blocks", {"blocks": 20}),
    ):
        print(f"ten times the {label}: {case(**change) / base:.1f} times as long")


if __name__ == "__main__":
    torch.set_num_threads(2)
    run_parts(start, memory, scaling)
