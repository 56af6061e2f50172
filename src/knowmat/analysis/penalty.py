"""The knowledge-matrix penalty: a squared norm that is differentiable in the weights."""

from functools import partial

import torch
from torch import Tensor

from knowmat.analysis.arguments import check_ends, check_plain_rule, check_seed
from knowmat.contract.sums import measure_and_scale
from knowmat.contract.traced import Traced
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.memory import free_memory, readable
from knowmat.core.outputs import Model, own_model
from knowmat.core.pytorch import exact
from knowmat.trace.batching import in_passes
from knowmat.trace.freeze import trace
from knowmat.trace.result import Trace


@leaves_as_found
def penalty(
    model: Model,
    batch: Tensor,
    other: Tensor | None = None,
    *,
    rows: int | None = None,
    effective: bool = False,
    rule: str = "chord",
    seed: int | None = None,
) -> Tensor:
    """‖M(other) − M(batch)‖², or ‖M(batch)‖² without `other`, as a mean over the samples.

    Gradients reach the weights, and not the inputs. The model must be in eval mode.

    Args:
        batch, other: (N, ...), of one shape.
        rows: use this many random rows, scaled so that the result is unbiased. By default all.
        effective: penalise [J | c], which also sees coordinates where the input is zero.
        seed: of the choice of rows. By default each call chooses afresh.
    """
    check_ends(model, batch, batch if other is None else other, single=False)
    check_plain_rule(rule, "penalty")
    rows = None if rows is None else whole(rows, "rows", 1)
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else check_seed(seed))

    grad = torch.is_grad_enabled()
    run = partial(trace, own_model(model), rule=rule, differentiable=grad, batched=True)
    alone = run(batch[:1])
    count = alone.output.numel()
    chosen = sorted(torch.randperm(count, generator=generator)[:rows].tolist())
    _check_room(alone, len(chosen) * len(batch) * (1 + (other is not None)))

    def matrices(inputs: Tensor, first: Trace) -> Tensor:
        parts: list[Trace] = []
        in_passes(inputs, len(inputs), first, run, lambda part, _: parts.append(part))
        if any(part.output.numel() != len(part.x) * count for part in parts):
            raise InvalidInput("The model gives more outputs for some samples than for others.")
        return torch.cat([_rows(part, chosen, effective, grad) for part in parts])

    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        difference = matrices(batch, alone)
        if other is not None:
            difference = matrices(other, run(other[:1])) - difference
        return difference.square().sum() * (count / len(chosen) / len(batch))


def _rows(frozen: Trace, chosen: list[int], effective: bool, grad: bool) -> Tensor:
    """(samples, len(chosen), d + 1), checked as every other row is."""
    samples, count = len(frozen.x), len(chosen)
    slope = Traced(frozen, chosen, "dense", None, samples)
    quiver, check = slope.quiver, slope.check
    with exact(frozen.x.device, grad=grad):
        seeds = torch.eye(count).to(frozen.x)[:, None].expand(count, samples, count)
        pulled = quiver.pull(seeds).reshape(count, samples, -1).transpose(0, 1)
        bias = quiver.push(torch.zeros_like(frozen.x)[None], affine=1)[0]
        matrices = torch.cat(
            [pulled if effective else pulled * check.x[:, None], bias[..., None]], 2
        )
    with exact(frozen.x.device):
        sums = measure_and_scale(pulled.detach(), check.x, check.probe, None)
        found = torch.stack([bias, bias.abs()])
        check.rows(sums, torch.arange(count, device=frozen.x.device), found)
    return matrices


def _check_room(alone: Trace, rows: int) -> None:
    """Autograd keeps about every unit of every row."""
    units = sum(alone.quiver.sizes)
    needed = rows * units * alone.x.element_size() // 2
    if needed > 1 << 28 and needed > (free := free_memory(alone.x.device)):
        raise TooLarge(
            f"The penalty's {rows:,} rows need about {readable(needed)}, and {readable(free)} of "
            "memory is free. Use a few random rows, as with rows=1, or a smaller batch."
        )
