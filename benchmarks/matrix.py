"""knowmat beside autograd, Captum and column probing: `python -m benchmarks.matrix`.

knowmat is timed from the call to the finished dense matrix. Each peer runs a slice at its two best
settings, straight after knowmat on the same input. The faster one is extrapolated and reported.

The processor's limit is the time of knowmat's multiply-adds, between live units and at its cut, at
the peak of a matrix product. To restrict both sides to AVX2, set these in the environment:

    NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma ATEN_CPU_CAPABILITY=avx2
    ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 OPENBLAS_CORETYPE=Haswell
"""

import argparse
import math
from collections.abc import Iterable
from statistics import median

import torch
from torch import Tensor, nn

import knowmat as km
from benchmarks import models, peers
from benchmarks.measure import Reading, measure, product_peak
from knowmat.contract.plan import Plan
from knowmat.core.pytorch import full_precision


def extrapolated(setting: peers.Setting, x: Tensor, seconds: float) -> Reading:
    """The setting's time for the whole matrix, from about `seconds` of it after a warm-up."""
    work = []
    once = measure(lambda: work.append(setting.prepare(x)), x.device, trim=True)
    first = measure(work[0], x.device)
    count = max(1, round(seconds / first.seconds))
    repeated = measure(lambda: [work[0]() is None for _ in range(count)], x.device)
    each = repeated.seconds / count
    return Reading(once.seconds + each * setting.repeats, once.peak + first.peak)


def leaders(settings: Iterable[peers.Setting], x: Tensor) -> list[peers.Setting]:
    """The two fastest settings, each by its best of two turns, since a machine's speed drifts."""
    seconds = dict.fromkeys(settings, math.inf)
    if len(seconds) > 2:
        for setting in [*seconds] * 2:
            seconds[setting] = min(seconds[setting], extrapolated(setting, x, 0.5).seconds)
    return sorted(seconds, key=seconds.get)[:2]


def multiply_adds(model: nn.Module, x: Tensor, rows: int) -> float:
    """Those of the live back end, through the narrowest cut if that takes fewer."""
    plan = Plan(km.matrix(model, x, range(rows)).slope.quiver, x, "")
    width = math.inf if plan.cut is None else plan.cut.width
    return min(rows * plan.live_cost, width * (plan.live_cost + rows * x.numel()))


def compare(name: str, options: argparse.Namespace, peak: float) -> None:
    device, rows = options.device, options.rows
    model, inputs = models.load(name, options.inputs)
    model, inputs = model.to(device), [x.to(device) for x in inputs]

    def ours(x: Tensor, rows: int = rows) -> Tensor:
        return km.matrix(model, x, range(rows)).dense()

    ours(inputs[0], 1)
    rivals = {"autograd": peers.fastest}
    if not options.quick:
        rivals |= {"Captum": peers.captum, "probing": peers.probing}
    trials: dict[str, dict[peers.Setting, list[Reading]]] = {
        who: {setting: [] for setting in leaders(make(model, inputs[0], rows), inputs[0])}
        for who, make in rivals.items()
    }
    readings: dict[str, list[Reading]] = {"knowmat": []}
    for x in inputs:
        readings["knowmat"].append(measure(lambda x=x: ours(x), device, trim=True))
        for who, tried in trials.items():
            for setting, found in tried.items():
                found.append(extrapolated(setting, x, 3.0 if who == "autograd" else 0.2))
    settings = {}
    for who, tried in trials.items():
        settings[who], readings[who] = min(
            tried.items(), key=lambda trial: median(reading.seconds for reading in trial[1])
        )

    own = [reading.seconds for reading in readings["knowmat"]]
    for who, found in readings.items():
        seconds = [reading.seconds for reading in found]
        if who == "knowmat":
            limits = [multiply_adds(model, x, rows) / peak for x in inputs]
            share = median(limit / time for limit, time in zip(limits, own, strict=True))
            note = f"{share:.0%} of the processor's limit"
        else:
            ratios = sorted(theirs / time for theirs, time in zip(seconds, own, strict=True))
            note = (
                f"{median(ratios):,.1f}× ({ratios[0]:,.1f}–{ratios[-1]:,.1f}); {settings[who].name}"
            )
        time = f"{'~' * (who != 'knowmat')}{median(seconds):,.2f}"
        memory = max(reading.peak for reading in found) / 1e6
        print(f"{name:20}{who:12}{time:>11}{memory:>9,.0f}   {note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=models.NAMES, help=" ".join(models.NAMES))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--inputs", type=int, default=5, help="photographs")
    parser.add_argument("--rows", type=int, default=peers.CLASSES, help="the first ROWS classes")
    parser.add_argument("--quick", action="store_true", help="no Captum and no probing")
    options = parser.parse_args()
    if unknown := set(options.models) - set(models.NAMES):
        parser.error(f"no model {unknown.pop()}; choose from {' '.join(models.NAMES)}")
    torch.set_num_threads(options.threads)
    if options.device.type == "cpu":  # Loads the kernels, and compiles them the first time.
        layers = torch.nn.Linear(200, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 99)
        km.matrix(torch.nn.Sequential(*layers), torch.randn(200), backend="live").dense()

    with full_precision(options.device):
        peak = product_peak(options.device)
        print(
            f"{options.device}, {options.threads} threads, peak {peak / 1e9:,.0f} G multiply-adds/s"
        )
        print(f"Medians of {options.inputs} inputs; ~ is extrapolated from a measured slice.")
        print("Memory is the peak above the model and the result.")
        print(f"{'model':20}{'method':12}{'seconds':>11}{'MB':>9}")
        for name in options.models:
            compare(name, options, peak)


if __name__ == "__main__":
    main()
