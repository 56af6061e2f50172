"""Whether `compute` scales: time and peak memory for 10,000 CIFAR-10 matrices against 1,000.

    python -m benchmarks.store [CIFAR_NPZ]

Each run is a fresh process. Time is that of the `compute` call after a warm-up, since imports
would flatter the ratio. Memory is the whole process's peak, and also its rise during the call.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

COUNTS = (1_000, 10_000)


def network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10)).eval()


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (sys.platform == "darwin" or 1024)


def measure(images, count):
    import knowmat as km

    model = network()
    with tempfile.TemporaryDirectory(dir=images.parent) as name:
        folder = Path(name)
        km.compute(model, np.load(images, mmap_mode="r")[:2], folder / "warm", progress=False)
        before, start = peak_memory(), time.perf_counter()
        store = km.compute(model, images, folder / "out", progress=False)
        seconds, peak = time.perf_counter() - start, peak_memory()
        assert len(store) == count
        start = time.perf_counter()
        km.compute(model, images, folder / "out", progress=False)
        resume = time.perf_counter() - start
        size = sum(path.stat().st_size for path in store.folder.rglob("*"))
    return seconds, peak / 1e6, (peak - before) / 1e6, size / 1e6, resume


def main():
    data = Path(os.environ.get("KNOWMAT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cifar", nargs="?", default=data / "cifar10" / "train.npz")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    pixels = np.load(arguments.cifar)["images"]
    runs = {count: [] for count in COUNTS}
    with tempfile.TemporaryDirectory() as folder:
        for count in COUNTS * arguments.repeats:
            np.save(images := Path(folder, f"{count}.npy"), pixels[:count])
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                runs[count].append(pool.apply(measure, (images, count)))
    few, many = ([statistics.median(c) for c in zip(*runs[n], strict=True)] for n in COUNTS)
    labels = ("seconds", "peak MB", "rise MB", "disk MB", "resume s")
    print(f"{'median':<10}{COUNTS[0]:>10,}{COUNTS[1]:>10,}{'ratio':>8}")
    for label, small, large in zip(labels, few, many, strict=True):
        print(f"{label:<10}{small:>10.2f}{large:>10.2f}{large / small:>8.2f}")


if __name__ == "__main__":
    main()
