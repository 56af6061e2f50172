"""Dense matrices for many samples, traced and pulled together where that gives the same result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from knowmat.contract.backends import check_backend, wants_samples_apart
from knowmat.contract.budget import row_bytes
from knowmat.contract.traced import Traced
from knowmat.core.arguments import check_input, check_options
from knowmat.core.baseline import Baseline, at_member, stacked
from knowmat.core.class_names import class_names_of
from knowmat.core.classes import Classes, Outputs, choose, top_count
from knowmat.core.errors import InvalidInput
from knowmat.core.memory import allocate
from knowmat.core.outputs import Model
from knowmat.trace.baseline import Start
from knowmat.trace.batching import in_passes
from knowmat.trace.replay.jobs import MOST_PREPARED_ROWS, for_job, must_redo
from knowmat.trace.replay.replayer import traced
from knowmat.trace.result import Trace

# The units of all samples in one pass: enough to hide Python's share, and no more than caches like.
_CPU_UNITS = 1 << 24
_GPU_UNITS = 1 << 27


@dataclass(frozen=True, eq=False)
class Batch:
    """Matrices (N, C, d + 1), their logits and classes (N, C), and residuals (N,)."""

    matrices: Tensor
    logits: Tensor
    residuals: Tensor
    classes: Tensor
    not_germ: list[str | None]
    fingerprint: str


def fill_batch(
    model: Model,
    batch: Tensor,
    classes: Classes | str | None,
    rule: str,
    backend: str,
    max_memory: int | None,
    scaled: bool,
    targets: Tensor | None = None,
    starts: Tensor | None = None,
) -> Batch:
    """M for each sample if `scaled`, and otherwise [J | c].

    Args:
        targets: (N, len(classes)), each sample's own output indices in place of `classes`.
        starts: (N or 1, B, ...), the baselines of each sample or of all. Several give the mean
            of their matrices, which is always scaled.
    """
    check_input(batch, single=False, batched=True)
    max_memory = check_options(model, classes, rule, max_memory)
    check_backend(backend, batch)
    count, each = len(batch), 1 if starts is None else starts.shape[1]

    def run(pairs: Tensor, runs: Model = model) -> Trace:
        """Pair number i·B + j is sample i, from its baseline j."""
        samples = pairs // each
        start = (
            None if starts is None else Start(model, starts[samples % len(starts), pairs % each])
        )
        with at_member(int(pairs[0]) % each, each):  # A batch that fails is run one by one.
            return traced(runs, batch[samples], rule, batched=True, start=start)

    pairs = torch.arange(count * each)
    alone = run(pairs[:1])
    outputs = Outputs.of(alone.output, class_names_of(model, classes))
    chosen = choose(classes, alone.output.numel(), alone.output.flatten(), outputs)
    like = alone.x
    ways_out = "Pass fewer samples or classes, or write them to a store with knowmat.compute."
    out = allocate((count, len(chosen), like.numel() + 1), like, ways_out)
    logits, residuals = like.new_empty(count, len(chosen)), like.new_zeros(count)
    not_germ: list[str | None] = [None] * count
    fingerprints: list[str] = []
    picked = torch.tensor(chosen).repeat(count, 1) if targets is None else targets
    index = torch.arange(len(chosen), device=like.device)
    if each > 1:
        out.zero_()

    def fill(frozen: Trace, part: slice) -> None:
        size, samples = len(frozen.x), pairs[part] // each
        if frozen.output.numel() != size * alone.output.numel():
            raise InvalidInput(
                f"Sample {int(samples[0])} gives {frozen.output.numel()} outputs and sample 0 "
                f"gives {alone.output.numel()}, so their matrices do not stack. Use knowmat.matrix."
            )
        is_first = pairs[part] % each == 0
        if top_count(classes):
            order = frozen.output.reshape(size, -1).argsort(dim=1, descending=True, stable=True)
            picked[samples[is_first]] = order[:, : len(chosen)].cpu()[is_first]
        own = picked[samples] if top_count(classes) or targets is not None else None
        slope = Traced(frozen, chosen, backend, max_memory, size, len(pairs) / size, own)
        check = slope.check
        rows = out[part] if each == 1 else allocate((size, *out.shape[1:]), like, ways_out)
        slope.fill(index, rows[:, :, :-1], check.x if scaled or each > 1 else None)
        assert check.residuals is not None
        rows[:, :, -1] = slope.bias()
        for sample in samples[is_first].tolist():
            not_germ[sample] = frozen.not_germ
        samples, is_first = samples.to(like.device), is_first.to(like.device)
        if each > 1:
            out.index_add_(0, samples, rows, alpha=1 / each)
        logits[samples[is_first]] = check.logits[is_first]
        residuals.scatter_reduce_(0, samples, check.residuals, "amax")
        fingerprints[:] = [slope.fingerprint]

    step = _samples_at_once(alone, len(pairs), len(chosen), max_memory, each > 1)
    jobs: list[Model] = []

    def repeated(passes: int) -> Callable[[Tensor], Trace]:
        jobs.append(for_job(model, passes, max_memory))
        return partial(run, runs=jobs[-1])

    pays = step > 1 or len(chosen) <= MOST_PREPARED_ROWS
    in_passes(pairs, step, alone, run, fill, repeated if pays else None)
    for job in jobs:
        if job is not model and must_redo(job):
            return fill_batch(
                job, batch, classes, rule, backend, max_memory, scaled, targets, starts
            )
    return Batch(out, logits, residuals, picked, not_germ, fingerprints[-1])


def starts_of(baseline: Baseline, batch: Tensor) -> Tensor | None:
    """`starts`, for what a user gives. A batch is a background, which all samples share."""
    if baseline is None:
        return None
    if isinstance(baseline, str):
        return stacked(baseline, batch).transpose(0, 1)
    return stacked(baseline, batch[:1]).transpose(0, 1)


def _samples_at_once(
    alone: Trace, count: int, rows: int, max_memory: int | None, holds_rows: bool
) -> int:
    quiver, like = alone.quiver, alone.x
    on_cpu = like.device.type == "cpu"
    if wants_samples_apart(like, rows * quiver.cost):
        return 1
    units = sum(quiver.sizes)
    units += rows * like.numel() if holds_rows else 0
    most = (_CPU_UNITS if on_cpu else _GPU_UNITS) // units
    if max_memory is not None:
        itemsize = like.element_size()
        most = min(most, max_memory // (units * itemsize + 16 * row_bytes(quiver, itemsize)))
    passes = -(-count // max(1, most))
    return -(-count // passes)
