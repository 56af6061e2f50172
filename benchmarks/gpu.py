"""Checks and times knowmat on a CUDA GPU: `python -m benchmarks.gpu [-o FILE] [--seconds N]`.

It needs no network and no data: weights are redrawn, and inputs are noise. Redrawn ResNets have
more live units than trained ones. Parts that would start after the time is up are left out.
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
import torchvision
from torch import Tensor, nn

import knowmat as km
from benchmarks import peers
from benchmarks.matrix import extrapolated
from benchmarks.measure import measure
from knowmat.core.pytorch import full_precision
from tests.support import randomised, relative

MODELS = ["resnet50", "resnet152", "vit_b_16"]
TESTS = ["tests/test_cuda.py", "tests/devices/api_cases.py", "tests/devices/triton_cases.py"]
TILES = [(32, 32, 128), (64, 32, 128), (64, 64, 128), (128, 32, 128), (32, 32, 256)]


def load(name: str, device: torch.device, side: int) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    options = {"image_size": side} if name.startswith("vit") else {}
    model = randomised(torchvision.models.get_model(name, **options), (3, side, side))
    return model.requires_grad_(False).to(device), torch.randn(1, 3, side, side).to(device)


def timed(model: nn.Module, x: Tensor, rows: int, backend: str) -> dict:
    """The second of two calls, since the first compiles. A failure is a result too."""

    def call() -> Tensor:
        return km.matrix(model, x, range(rows), backend=backend).dense()

    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "The Triton kernels")
            expected = km.matrix(model, x, range(2), backend="dense").dense()
            error = relative(call()[:2].cpu(), expected.cpu())
            reading = measure(call, x.device)
    except Exception as failure:
        return {"failed": f"{type(failure).__name__}: {failure}"[:400]}
    return {"seconds": reading.seconds, "bytes": reading.peak, "error": error}


def torch_func(model: nn.Module, x: Tensor, rows: int) -> dict:
    found = {}
    for setting in peers.torch_func(model, x, rows):
        try:
            found[setting.name] = extrapolated(setting, x, 0.5).seconds
        except torch.OutOfMemoryError:
            continue
    best = min(found, key=found.get)
    return {"seconds": found[best], "setting": best}


def side_by_side(name: str, device: torch.device, rows: int, side: int) -> dict:
    model, x = load(name, device, side)
    with full_precision(device):
        found = {"torch.func": torch_func(model, x, rows)}
    for backend in ("dense", "live", "auto"):
        own = found[backend] = timed(model, x, rows, backend)
        if "seconds" in own:
            own["times torch.func"] = found["torch.func"]["seconds"] / own["seconds"]
    return found


def with_tile(sizes: tuple[int, int, int], device: torch.device, rows: int, side: int) -> dict:
    from knowmat.contract.backends.gpu import runner

    with mock.patch.object(runner, "TILE", runner.Tile(*sizes)):
        return asdict(runner.TILE) | timed(*load(MODELS[0], device, side), rows, "live")


def run_tests(seconds: float) -> dict:
    tests = TESTS if find_spec("triton") else TESTS[:-1]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", *tests]
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return {"passed": None, "output": f"Stopped after {seconds:.0f} seconds."}
    return {"passed": done.returncode == 0, "output": done.stdout[-3000:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--out", type=Path, default=Path("knowmat-gpu.json"))
    parser.add_argument("--seconds", type=float, default=420, help="start nothing after this")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--rows", type=int, default=peers.CLASSES)
    parser.add_argument("--side", type=int, default=224, help="of the input")
    options = parser.parse_args()
    on_cuda = options.device.type == "cuda"
    if on_cuda and not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU here. For the CPU, run python -m benchmarks.matrix.")
    job = options.device, options.rows, options.side
    parts: dict[str, Callable[[], dict]] = {n: partial(side_by_side, n, *job) for n in MODELS}
    if on_cuda:
        parts = {"tests": partial(run_tests, 0.4 * options.seconds)} | parts
    if on_cuda and find_spec("triton"):
        parts |= {f"tile {sizes}": partial(with_tile, sizes, *job) for sizes in TILES}
    card = torch.cuda.get_device_name(options.device) if on_cuda else "cpu"
    results, start = {"device": card, "torch": torch.__version__}, time.monotonic()
    for name, part in parts.items():
        has_time = time.monotonic() - start < options.seconds
        results[name] = part() if has_time else "left out for lack of time"
        print(name, json.dumps(results[name]), flush=True)
        options.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
