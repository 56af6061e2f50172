"""Few rows and many samples, beside hand-written autograd: `python -m benchmarks.few_rows [JOB]`.

The peer is the fastest of a loop over `autograd.grad`, batched gradients and `torch.func`, in
either memory format, with the weights' gradients off. knowmat and the peer then take turns, on
another input than the one that the model was prepared with.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

import knowmat as km
from benchmarks import models, peers

JOBS = [f"{name}:{rows}" for rows in (1, 5) for name in ("resnet18", "resnet50", "smollm2")]
JOBS += ["resnet20:10", "mlp:10"]
Work = Callable[[], object]


def by_loop(model: nn.Module, x: Tensor, rows: int) -> Tensor:
    x = x.detach().requires_grad_()
    y = model(x)
    last = rows - 1
    found = [torch.autograd.grad(y[:, c].sum(), x, retain_graph=c < last)[0] for c in range(rows)]
    return torch.stack(found) * x.detach()


def by_batched_gradients(model: nn.Module, x: Tensor, rows: int) -> Tensor:
    x = x.detach().requires_grad_()
    y = model(x)
    return torch.autograd.grad(y, x, _basis(y, rows), is_grads_batched=True)[0] * x.detach()


def by_torch_func(model: nn.Module, x: Tensor, rows: int) -> Tensor:
    y, vjp = torch.func.vjp(model, x)
    return torch.vmap(vjp)(_basis(y, rows))[0] * x


def _basis(y: Tensor, rows: int) -> Tensor:
    return torch.eye(rows, y.shape[1])[:, None].expand(-1, len(y), -1)


def rivals(model: nn.Module, x: Tensor, rows: int) -> Iterator[tuple[str, Work]]:
    chunks = [1] if len(x) == 1 else [16, 64] if x.ndim == 4 else [128, len(x)]
    for label, network, layout in peers.layouts(model, x):
        for method in (by_loop, by_batched_gradients, by_torch_func):
            for chunk in chunks:

                def run(method=method, network=network, layout=layout, chunk=chunk):
                    parts = x.contiguous(memory_format=layout).split(chunk)
                    return [method(network, part, rows) for part in parts]

                size = f", {chunk} samples" if len(x) > 1 else ""
                yield method.__name__[3:].replace("_", " ") + size + label, run


def compiled(model: nn.Module, x: Tensor) -> Work:
    """One row by a compiled forward and backward pass. Its first call compiles, with no cache."""
    torch.compiler.config.force_disable_caches = True
    *_, (_, network, layout) = peers.layouts(model, x)
    return partial(by_loop, torch.compile(network), x.contiguous(memory_format=layout), 1)


def seconds(call: Work) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(job: str, turns: int, backend: str, compiles: bool) -> None:
    name, rows = job.split(":")[0], int(job.split(":")[1])
    model, (example, x) = models.load(name, 2)
    ours: dict[str, Work] = {"matrices": partial(km.matrices, model, x, backend=backend)}
    start_up = {}
    if len(x) == 1:

        def dense(given, z=x):
            return km.matrix(given, z, range(rows), backend=backend).dense()

        dense(model)  # Loads the code, which no later model needs again.
        start = time.perf_counter()
        dense(fast := km.prepare(model, example), example)
        start_up["prepared"] = time.perf_counter() - start
        ours = {"unprepared": partial(dense, model), "prepared": partial(dense, fast)}
        if compiles and rows == 1:
            ours["compiled"] = compiled(model, x)
            start_up["compiled"] = seconds(ours["compiled"])
    for run in [*ours.values()] * 2:
        run()
    tried = dict(rivals(model, x, rows))
    best = {who: min(seconds(run) for _ in range(1 + (len(x) == 1))) for who, run in tried.items()}
    tried = {who: tried[who] for who in sorted(best, key=best.get)[:2]}
    times = {who: [] for who in ours | tried}
    for _ in range(turns):
        for who, run in (ours | tried).items():
            times[who].append(seconds(run))
    peer = min(tried, key=lambda who: median(times[who]))
    print(f"{job}: the peer takes {median(times[peer]):.3f} s ({peer})")
    for who in ours:
        ratios = sorted(theirs / own for theirs, own in zip(times[peer], times[who], strict=True))
        first = f", after {start_up[who]:.1f} s to the first row" if who in start_up else ""
        print(
            f"  {who:11}{median(times[who]):7.3f} s{median(ratios):6.2f}× "
            f"({ratios[0]:.2f}–{ratios[-1]:.2f}){first}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="MODEL:ROWS")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile on one row")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for job in options.jobs:
        compare(job, options.turns, options.backend, options.compile)


if __name__ == "__main__":
    main()
