"""Attacks that seek the smallest ℓ2 change: Carlini–Wagner and DeepFool."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.attacks._base import BuiltIn, Streams, margin, still_right
from knowmat.core.outputs import Model
from knowmat.models.pixels import per_sample


@dataclass(frozen=True, kw_only=True)
class CW(BuiltIn):
    """Adam on ‖δ‖² + c·max(margin, −kappa), at one fixed c (Carlini and Wagner 2017).

    Returns the closest iterate that fools the model by `kappa`, or else the last. A sample stops
    early once it has such an iterate and its cost has risen over a tenth of the `steps`. `rate`
    is Adam's learning rate.
    """

    c: float = 1.0
    kappa: float = 0.0
    rate: float = 0.01
    steps: int = 50

    def _perturb(self, model: Model, pixels: Tensor, labels: Tensor, streams: Streams) -> Tensor:
        out, todo = pixels.clone(), still_right(model, pixels, labels)
        # Pixels at exactly 0 or 1 would start at infinity, where tanh has no gradient.
        w = ((2 * pixels - 1) * (1 - 1e-6)).atanh().requires_grad_()
        optimizer = torch.optim.Adam([w], lr=self.rate)
        closest = pixels.new_full((len(pixels),), math.inf)
        checked_cost = closest.clone()
        for step in range(self.steps + 1):
            if not len(todo):
                break
            point = (w[todo].tanh() + 1) / 2
            distance = (point - pixels[todo]).square().flatten(1).sum(1)
            lead = margin(model(point), labels[todo])
            cost = distance + self.c * lead.clamp(min=-self.kappa)
            if step < self.steps:
                w.grad = torch.autograd.grad(cost.sum(), w)[0]
                optimizer.step()

            point, distance, cost = point.detach(), distance.detach(), cost.detach()
            closer = (lead < -self.kappa) & (distance < closest[todo])
            closest[todo[closer]] = distance[closer]
            found = closest[todo].isfinite()
            out[todo[closer | ~found]] = point[closer | ~found]
            if step % max(self.steps // 10, 1) == 0:
                finished = found & (cost > checked_cost[todo])
                checked_cost[todo] = cost
                todo = todo[~finished]
        return out


@dataclass(frozen=True, kw_only=True)
class DeepFool(BuiltIn):
    """Step to the nearest linearised class boundary, until across (Moosavi-Dezfooli et al. 2016).

    Each step costs one backward pass for each of the `candidates` highest other classes. It takes
    at most `steps`, and lengthens their sum by the share `overshoot`.
    """

    overshoot: float = 0.02
    steps: int = 200
    candidates: int = 10

    def _perturb(self, model: Model, pixels: Tensor, labels: Tensor, streams: Streams) -> Tensor:
        out, total = pixels.clone(), torch.zeros_like(pixels)
        todo = torch.arange(len(pixels), device=pixels.device)
        for _ in range(self.steps):
            # A pass without gradients drops finished samples before their many backward passes.
            todo = todo[still_right(model, out[todo], labels[todo])]
            if not len(todo):
                break
            step = self._to_boundary(model, out[todo], labels[todo])
            total[todo] += step
            out[todo] = (pixels[todo] + (1 + self.overshoot) * total[todo]).clamp(0, 1)
            todo = todo[step.flatten(1).any(1)]
            if not len(todo):
                break
        return out

    def _to_boundary(self, model: Model, point: Tensor, labels: Tensor) -> Tensor:
        logits = model(point.requires_grad_())
        others = logits.scatter(1, labels[:, None], -math.inf)
        rivals = others.topk(min(self.candidates, logits.shape[1] - 1)).values
        gaps = rivals - logits.gather(1, labels[:, None])
        step, nearest = torch.zeros_like(point), point.new_full((len(point),), math.inf)
        for gap in gaps.T:
            normal = torch.autograd.grad(gap.sum(), point, retain_graph=True)[0]
            length = normal.flatten(1).norm(dim=1)
            # The constant keeps a point that lies on the boundary from staying there.
            distance = (gap.detach().abs() + 1e-4) / length
            closer = distance < nearest
            move = per_sample(distance / length, point) * normal
            step = move.where(per_sample(closer, point), step)
            nearest = distance.where(closer, nearest)
        return step
