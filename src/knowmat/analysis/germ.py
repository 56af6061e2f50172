"""A few statistics of a classifier's germ: its largest logits, and their slopes in the input."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from knowmat.analysis.image_detail import TINY, details, levelled
from knowmat.api.batch import fill_batch
from knowmat.core.arguments import check_input
from knowmat.core.outputs import Model, logits_of, own_model
from knowmat.models.pixels import require_eval

ROWS = 10
"""How many of the largest logits are used."""

_VALUES_AT_ONCE = 1 << 18


class Germ(NamedTuple):
    """The largest logits (N, k) in falling order, their slopes (N, k, d), and the top class."""

    logits: Tensor
    slopes: Tensor
    predicted: Tensor


def germ_at(model: Model, x: Tensor) -> Germ:
    """The germ at each input of the batch, on the CPU in float64."""
    # The tangent rule gives the true slope of any model. A chord depends on how it is written.
    found = fill_batch(model, x, f"top{ROWS}", "tangent", "auto", None, scaled=False)
    logits, slopes = found.logits.cpu().double(), found.matrices[:, :, :-1].cpu().double()
    if logits.shape[1] > 1:
        return Germ(logits, slopes, found.classes[:, 0])
    # One logit decides between two classes, of which the other has the logit 0.
    slopes = functional.pad(slopes * logits.sign()[..., None], (0, 0, 0, 1))
    return Germ(functional.pad(logits.abs(), (0, 1)), slopes, (logits[:, 0] > 0).long())


def germ_statistics(model: Model, x: Tensor) -> Tensor:
    """`statistics` of each input of the batch."""
    rows = []
    for part in parts(x):
        germ = germ_at(model, part)
        rows.append(statistics(part.cpu().double(), germ.logits, germ.slopes))
    return torch.cat(rows).to(x.dtype)


def parts(x: Tensor) -> tuple[Tensor, ...]:
    """The batch in parts whose germs take little memory."""
    return x.split(part_size(x))


def part_size(x: Tensor) -> int:
    return max(1, _VALUES_AT_ONCE // x[0].numel())


def statistics(x: Tensor, logits: Tensor, slopes: Tensor) -> Tensor:
    """(N, 5) for images and (N, 4) for other inputs. docs/attacks.md explains the columns.

    The predicted class has a boundary with each rival. Its gap is the difference of their logits,
    and its normal is the difference of their slopes.
    """
    gaps = logits[:, :1] - logits[:, 1:]
    normals = slopes[:, :1] - slopes[:, 1:]
    lengths = normals.norm(dim=2) + TINY
    normals = normals / lengths[..., None]
    found, root = details(x), math.sqrt(x[0].numel())
    noise = [_log(dot(normals.abs(), detail.abs()) / root).mean(1) for detail in found]
    pattern = _unit(sum(_unit(levelled(detail)) for detail in found) if x.ndim == 4 else x)
    # A random pattern has a cosine near 1/√d. The half brings its spread to that of the logarithms.
    alignment = dot(normals[:, :1], pattern)[:, 0] * root / 2
    return torch.stack([_log((gaps / lengths).amin(1)), _log(gaps.mean(1)), *noise, alignment], 1)


def logit_statistics(model: Model, x: Tensor) -> Tensor:
    """The largest logits in falling order, and the logarithm of the first gap."""
    logits = _largest_logits(model, x)
    return torch.cat([logits, _log(logits[:, :1] - logits[:, 1:2])], 1).to(x.dtype)


def statistics_without_slopes(model: Model, x: Tensor) -> Tensor:
    """What is left of `statistics` with no slopes: the gaps, and how noisy the input is."""
    logits = _largest_logits(model, x)
    gaps = logits[:, :1] - logits[:, 1:]
    noise = [
        torch.stack([detail.abs().flatten(1).mean(1) for detail in details(part.cpu().double())], 1)
        for part in parts(x)
    ]
    return _log(torch.cat([gaps[:, :1], gaps.mean(1, True), torch.cat(noise)], 1)).to(x.dtype)


def _largest_logits(model: Model, x: Tensor) -> Tensor:
    check_input(x, single=False, batched=True)
    require_eval(model, x)
    with torch.no_grad():
        logits = logits_of(own_model(model)(x.clone())).reshape(len(x), -1).cpu().double()
    if logits.shape[1] == 1:
        logits = functional.pad(logits.abs(), (0, 1))
    return logits.sort(1, descending=True).values[:, :ROWS]


def _log(values: Tensor) -> Tensor:
    return (values + TINY).log()


def _unit(batch: Any) -> Tensor:
    return functional.normalize(batch.flatten(1), eps=TINY)


def dot(rows: Tensor, batch: Tensor) -> Tensor:
    """Each sample's (k, d) rows times its own values: (N, k)."""
    return (rows @ batch.flatten(1)[..., None])[..., 0]
