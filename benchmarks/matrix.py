"""knowmat beside torch.func, Captum and column probing: `python -m benchmarks.matrix`.

knowmat is timed from the call to the finished dense matrix. Each peer runs a slice at its two best
settings, straight after knowmat on the same input. The faster one is extrapolated and reported.
"""

import argparse
import contextlib
import math
from collections.abc import Iterable, Iterator
from statistics import median
from unittest import mock

import torch
from torch import Tensor

import knowmat as km
from benchmarks import models, peers
from benchmarks.measure import Reading, measure, product_peak
from knowmat.contract.backends.dense import Dense
from knowmat.contract.backends.live import Live, runner
from knowmat.contract.live_plan.steps import StencilStep
from knowmat.core.pytorch import full_precision


@contextlib.contextmanager
def counting() -> Iterator[list[float]]:
    """Collects the multiply-adds that the back ends are asked for."""
    counts: list[float] = []
    costs = {
        (runner, "run"): lambda program, _, out, budget: (
            out.shape[1] * sum(step.work for step in program.steps if isinstance(step, StencilStep))
        ),
        (Dense, "pull_rows"): lambda _, quiver, seeds, out: out.shape[1] * quiver.cost,
        (Live, "expand_in_place"): lambda _, head, out: head.numel() * out.shape[1],
        (Dense, "expand_in_place"): lambda _, head, out: head.numel() * out.shape[1],
    }
    with contextlib.ExitStack() as stack:
        for (owner, name), cost in costs.items():

            def counted(*args, real=getattr(owner, name), cost=cost):  # noqa: B008
                counts.append(cost(*args))
                return real(*args)

            stack.enter_context(mock.patch.object(owner, name, counted))
        yield counts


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
    """The two fastest settings, each by its best of three turns, since a machine's speed drifts."""
    seconds = dict.fromkeys(settings, math.inf)
    if len(seconds) > 2:
        for setting in [*seconds] * 3:
            seconds[setting] = min(seconds[setting], extrapolated(setting, x, 0.5).seconds)
    return sorted(seconds, key=seconds.get)[:2]


def compare(name: str, options: argparse.Namespace, peak: float) -> None:
    device, batched = options.device, name in models.BATCHED
    model, inputs = models.load(name, options.inputs)
    model, inputs = model.to(device), [x.to(device) for x in inputs]
    rows = 10 if batched else options.rows

    def ours(x: Tensor, rows: int = rows) -> Tensor:
        return km.matrices(model, x) if batched else km.matrix(model, x, range(rows)).dense()

    ours(inputs[0], 1)
    rivals = {"torch.func": peers.torch_func_batched if batched else peers.torch_func}
    if not options.quick:
        rivals |= {"Captum": peers.captum, "probing": peers.probing}
    trials: dict[str, dict[peers.Setting, list[Reading]]] = {
        who: {setting: [] for setting in leaders(make(model, inputs[0], rows), inputs[0])}
        for who, make in rivals.items()
    }
    readings: dict[str, list[Reading]] = {"knowmat": []}
    limits = []
    for x in inputs:
        with counting() as counts:
            readings["knowmat"].append(measure(lambda x=x: ours(x), device, trim=not batched))
        limits.append(sum(counts) / peak)
        for who, tried in trials.items():
            for setting, found in tried.items():
                found.append(extrapolated(setting, x, 3.0 if who == "torch.func" else 0.2))
    settings = {}
    for who, tried in trials.items():
        settings[who], readings[who] = min(
            tried.items(), key=lambda trial: median(reading.seconds for reading in trial[1])
        )

    own = [reading.seconds for reading in readings["knowmat"]]
    for who, found in readings.items():
        seconds = [reading.seconds for reading in found]
        if who == "knowmat":
            share = median(limit / time for limit, time in zip(limits, own, strict=True))
            note = f"limit {median(limits):.3g} s, {share:.0%} of it reached"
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
    parser.add_argument("--inputs", type=int, default=5, help="photographs, or batches")
    parser.add_argument("--rows", type=int, default=peers.CLASSES, help="the first ROWS classes")
    parser.add_argument("--quick", action="store_true", help="torch.func is the only peer")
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
