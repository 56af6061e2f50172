"""The knowledge-matrix penalty: a squared norm that is differentiable in the weights."""

import numbers

import torch
from torch import Tensor

from knowmat.analysis.arguments import check_ends, check_seed
from knowmat.api.traced import Traced
from knowmat.contract.backends.dense import measure_and_scale
from knowmat.core.arguments import check_options
from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.memory import free_memory, readable
from knowmat.core.outputs import Model
from knowmat.core.pytorch import exact
from knowmat.trace.freeze import Trace, trace
from knowmat.trace.independence import keeps_apart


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
    check_options(model, batch, None, rule, "dense", None)
    if rows is not None and not (isinstance(rows, numbers.Integral) and rows > 0):
        raise InvalidInput(f"rows is how many random rows to use, 1 or more, not {rows!r}.")
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else check_seed(seed))

    alone = trace(model, batch[:1], rule)
    count = alone.output.numel()
    chosen = sorted(torch.randperm(count, generator=generator)[:rows].tolist())
    _check_room(alone, len(chosen) * len(batch) * (1 + (other is not None)))
    grad = torch.is_grad_enabled()

    def matrices(inputs: Tensor, first: Trace | None) -> Tensor:
        parts = _traces(model, inputs, rule, grad, first or trace(model, inputs[:1], rule))
        if any(part.output.numel() != len(part.x) * count for part in parts):
            raise InvalidInput("The model gives more outputs for some samples than for others.")
        return torch.cat([_rows(part, chosen, effective, grad) for part in parts])

    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        difference = matrices(batch, alone)
        if other is not None:
            difference = matrices(other, None) - difference
        return difference.square().sum() * (count / len(chosen) / len(batch))


def _traces(model: Model, batch: Tensor, rule: str, grad: bool, alone: Trace) -> list[Trace]:
    """One trace of the batch, or one a sample where samples affect one another or the branches."""
    if len(batch) > 1 and not alone.branched:
        try:
            together = trace(model, batch, rule, grad)
        except Exception:
            # A fixed batch size. Any real fault shows again one by one.
            together = None
        with torch.no_grad():
            if together is not None and keeps_apart(
                together, alone, batch, lambda x: trace(model, x, rule)
            ):
                return [together]
    return [trace(model, sample, rule, grad) for sample in batch.split(1)]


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
        check.rows(sums, torch.arange(count, device=frozen.x.device))
    return matrices


def _check_room(alone: Trace, rows: int) -> None:
    """Autograd keeps about every unit of every row."""
    units = sum(map(alone.quiver.size, range(len(alone.quiver.shapes))))
    needed = rows * units * alone.x.element_size() // 2
    if needed > 1 << 28 and needed > (free := free_memory(alone.x.device)):
        raise TooLarge(
            f"The penalty's {rows:,} rows need about {readable(needed)}, and {readable(free)} of "
            "memory is free. Use a few random rows, as with rows=1, or a smaller batch."
        )
