"""Few rows and many samples, beside hand-written autograd: `python -m benchmarks.few_rows [JOB]`.

The peer is the fastest of a loop over `autograd.grad`, batched gradients and `torch.func`, in
either memory format, with the weights' gradients off. knowmat and the peer then take turns.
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
from benchmarks.measure import measure

JOBS = [f"{name}:{rows}" for rows in (1, 5) for name in ("resnet18", "resnet50", "smollm2")]
JOBS += ["resnet20:10", "mlp:10"]


def by_loop(model: nn.Module, x: Tensor, rows: int) -> Tensor:
    x = x.detach().requires_grad_()
    y = model(x)
    found = [torch.autograd.grad(y[:, c].sum(), x, retain_graph=True)[0] for c in range(rows)]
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


def rivals(model: nn.Module, x: Tensor, rows: int) -> Iterator[tuple[str, Callable[[], object]]]:
    chunks = [1] if len(x) == 1 else [16, 64] if x.ndim == 4 else [128, len(x)]
    for label, network, layout in peers.layouts(model, x):
        for method in (by_loop, by_batched_gradients, by_torch_func):
            for chunk in chunks:

                def run(method=method, network=network, layout=layout, chunk=chunk):
                    parts = x.contiguous(memory_format=layout).split(chunk)
                    return [method(network, part, rows) for part in parts]

                size = f", {chunk} samples" if len(x) > 1 else ""
                yield method.__name__[3:].replace("_", " ") + size + label, run


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(job: str, turns: int, backend: str) -> None:
    name, rows = job.split(":")[0], int(job.split(":")[1])
    model, (x,) = models.load(name, 1)
    ours = partial(km.matrices, model, x, backend=backend)
    if len(x) == 1:
        ours = lambda: km.matrix(model, x, range(rows), backend=backend).dense()  # noqa: E731
    ours(), ours()
    tried = dict(rivals(model, x, rows))
    best = {who: min(seconds(run) for _ in range(1 + (len(x) == 1))) for who, run in tried.items()}
    times = {who: [] for who in ("knowmat", *sorted(best, key=best.get)[:2])}
    for _ in range(turns):
        for who, found in times.items():
            found.append(seconds(tried.get(who, ours)))
    own = times.pop("knowmat")
    who = min(times, key=lambda who: median(times[who]))
    ratios = sorted(theirs / mine for theirs, mine in zip(times[who], own, strict=True))
    memory = measure(ours, x.device, trim=True).peak / 1e6
    print(
        f"{job:14}{median(own):9.3f}{median(times[who]):9.3f}{median(ratios):7.2f}× "
        f"({ratios[0]:.2f}–{ratios[-1]:.2f}){memory:7.0f}   {who}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="MODEL:ROWS")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{'job':14}{'knowmat':>9}{'peer':>9}{'ratio':>8}{'':12}{'MB':>7}   peer")
    for job in options.jobs:
        compare(job, options.turns, options.backend)


if __name__ == "__main__":
    main()
