"""What a store costs, and whether that is linear in the number of inputs.

    python -m benchmarks.store [tables|images] [--threads N] [--rows N] [--cifar NPZ]

tables: `compute` and `to_pandas` beside `matrices`, for 100,000 rows and for ten times as many.
images: `compute` for 10,000 CIFAR-10 matrices against 1,000.

Each run is a fresh process. Time is that of the calls after a warm-up, since imports would flatter
the ratio. Memory is the whole process's peak, and also its rise during the calls.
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
FORMS = ("tensor", "DataFrame", "CSV")
FEATURES = 20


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


def measure_images(threads, images, count):
    import torch

    import knowmat as km

    torch.set_num_threads(threads)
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


def measure_table(threads, form, count, clock):
    import pandas as pd
    import torch
    from torch import nn

    import knowmat as km

    def timed(work):
        start = clock()
        return work(), clock() - start

    def given(rows, path):
        if form == "tensor":
            return rows
        frame = pd.DataFrame(rows.numpy()).add_prefix("x").assign(label=np.arange(len(rows)) % 3)
        if form == "DataFrame":
            return frame
        frame.to_csv(path, index=False)
        return path

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    layers = nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    model, x = nn.Sequential(*layers).eval(), torch.randn(count, FEATURES)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        few, inputs = given(x[:100], folder / "few.csv"), given(x, folder / "all.csv")
        km.compute(model, few, folder / "warm", progress=False).to_pandas()
        before = peak_memory()
        store, compute = timed(lambda: km.compute(model, inputs, folder / "out", progress=False))
        table, to_pandas = timed(store.to_pandas)
        rise = (peak_memory() - before) / 1e6
        resume = timed(lambda: km.compute(model, inputs, folder / "out", progress=False))[1]
    expected = km.matrices(model, x).flatten(0, 1).numpy()
    # In batches of other sizes, a few rows fall on the other side of a kink.
    assert np.isclose(table.to_numpy(), expected, atol=1e-5).all(1).mean() > 0.999
    matrices = statistics.median(timed(lambda: km.matrices(model, x))[1] for _ in range(3))
    return matrices, compute, to_pandas, (compute + to_pandas) / matrices, resume, rise


def medians(measure, cases, repeats):
    """For each case, the median of each figure."""
    runs = [[] for _ in cases]
    for _ in range(repeats):
        for own, case in zip(runs, cases, strict=True):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                own.append(pool.apply(measure, case))
    return [[statistics.median(figure) for figure in zip(*own, strict=True)] for own in runs]


def report(title, counts, labels, few, many):
    print(f"\n{title:<14}{counts[0]:>11,}{counts[1]:>11,}{'ratio':>8}")
    for label, small, large in zip(labels, few, many, strict=True):
        ratio = f"{large / small:.2f}" if small else ""
        print(f"{label:<14}{small:>11.2f}{large:>11.2f}{ratio:>8}", flush=True)


def tables(arguments):
    counts = arguments.rows, 10 * arguments.rows
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    labels = ("matrices s", "compute s", "to_pandas s", "× matrices", "resume s", "rise MB")
    for form in FORMS:
        cases = [(arguments.threads, form, count, clock) for count in counts]
        report(form, counts, labels, *medians(measure_table, cases, arguments.repeats))


def images(arguments):
    pixels = np.load(arguments.cifar)["images"]
    with tempfile.TemporaryDirectory() as folder:
        cases = [(arguments.threads, Path(folder, f"{count}.npy"), count) for count in COUNTS]
        for _, path, count in cases:
            np.save(path, pixels[:count])
        found = medians(measure_images, cases, arguments.repeats)
    report("CIFAR-10", COUNTS, ("seconds", "peak MB", "rise MB", "disk MB", "resume s"), *found)


def main():
    data = Path(os.environ.get("KNOWMAT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    parts = {"tables": tables, "images": images}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=parts, help="by default both")
    parser.add_argument("--cifar", default=data / "cifar10" / "train.npz")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for tables, on a busy machine")
    arguments = parser.parse_args()
    for part in [arguments.part] if arguments.part else parts:
        parts[part](arguments)


if __name__ == "__main__":
    main()
