"""Dense matrices for many samples, traced and pulled together where that gives the same result."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from knowmat.contract.backends import check_backend, wants_samples_apart
from knowmat.contract.budget import row_bytes
from knowmat.contract.traced import Traced
from knowmat.core.arguments import check_input, check_options
from knowmat.core.class_names import class_names_of
from knowmat.core.classes import Classes, Outputs, choose, top_count
from knowmat.core.errors import InvalidInput
from knowmat.core.memory import allocate
from knowmat.core.outputs import Model
from knowmat.trace.batching import in_passes
from knowmat.trace.freeze import Trace, trace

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
) -> Batch:
    """M for each sample if `scaled`, and otherwise [J | c].

    Args:
        targets: (N, len(classes)), each sample's own output indices in place of `classes`.
    """
    check_input(batch, single=False, batched=True)
    max_memory = check_options(model, classes, rule, max_memory)
    check_backend(backend, batch)
    alone = trace(model, batch[:1], rule)
    outputs = Outputs.of(alone.output, class_names_of(model, classes))
    chosen = choose(classes, alone.output.numel(), alone.output.flatten(), outputs)
    count, like = len(batch), alone.x
    ways_out = "Pass fewer samples or classes, or write them to a store with knowmat.compute."
    out = allocate((count, len(chosen), like.numel() + 1), like, ways_out)
    logits, residuals = like.new_empty(count, len(chosen)), like.new_empty(count)
    not_germ: list[str | None] = [None] * count
    fingerprints: list[str] = []
    picked = torch.tensor(chosen).repeat(count, 1) if targets is None else targets
    index = torch.arange(len(chosen), device=like.device)

    def fill(frozen: Trace, part: slice) -> None:
        samples = len(frozen.x)
        if frozen.output.numel() != samples * alone.output.numel():
            raise InvalidInput(
                f"Sample {part.start} gives {frozen.output.numel()} outputs and sample 0 gives "
                f"{alone.output.numel()}, so their matrices do not stack. Use knowmat.matrix."
            )
        if top_count(classes):
            order = frozen.output.reshape(samples, -1).argsort(dim=1, descending=True, stable=True)
            picked[part] = order[:, : len(chosen)].cpu()
        own = picked[part] if top_count(classes) or targets is not None else None
        slope = Traced(frozen, chosen, backend, max_memory, samples, count / samples, own)
        check = slope.check
        slope.fill(index, out[part, :, :-1], check.x if scaled else None)
        assert check.residuals is not None
        out[part, :, -1] = slope.bias()
        logits[part], residuals[part] = check.logits, check.residuals
        not_germ[part] = [frozen.not_germ] * samples
        fingerprints.append(slope.fingerprint)

    step = _samples_at_once(alone, count, len(chosen), max_memory)
    in_passes(batch, step, alone, partial(trace, model, rule=rule, batched=True), fill)
    return Batch(out, logits, residuals, picked, not_germ, fingerprints[-1])


def _samples_at_once(alone: Trace, count: int, rows: int, max_memory: int | None) -> int:
    quiver, like = alone.quiver, alone.x
    on_cpu = like.device.type == "cpu"
    if wants_samples_apart(like, rows * quiver.cost):
        return 1
    units = sum(map(quiver.size, range(len(quiver.shapes))))
    most = (_CPU_UNITS if on_cpu else _GPU_UNITS) // units
    if max_memory is not None:
        itemsize = like.element_size()
        most = min(most, max_memory // (units * itemsize + 16 * row_bytes(quiver, itemsize)))
    passes = -(-count // max(1, most))
    return -(-count // passes)
