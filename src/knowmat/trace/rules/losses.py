"""Fused losses, spelled as an elementwise function and a reduction.

Inside its own spelling a loss is recorded as it stands, and is then frozen as any activation is.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.trace.rules.fused import Arguments, spells


def _reduced(losses: Tensor, args: Arguments) -> Tensor:
    if args.get("weight") is not None:
        losses = losses * args["weight"]
    reduction = ("none", "mean", "sum")[args["reduction"]]
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


@spells("mse_loss")
def _squared_error(args: Arguments) -> Tensor:
    return _reduced((args["self"] - args["target"]).square(), args)


@spells("huber_loss")
def _huber(args: Arguments) -> Tensor:
    miss = args["self"] - args["target"]
    return _reduced(F.huber_loss(miss, torch.zeros_like(miss), "none", args["delta"]), args)


@spells("smooth_l1_loss")
def _smooth_l1(args: Arguments) -> Tensor:
    miss = args["self"] - args["target"]
    losses = F.smooth_l1_loss(miss, torch.zeros_like(miss), reduction="none", beta=args["beta"])
    return _reduced(losses, args)


@spells("soft_margin_loss")
def _soft_margin(args: Arguments) -> Tensor:
    margin = args["self"] * args["target"]
    return _reduced(F.soft_margin_loss(margin, torch.ones_like(margin), reduction="none"), args)


@spells("binary_cross_entropy")
def _on_probabilities(args: Arguments) -> Tensor:
    return _cross_entropy(F.binary_cross_entropy, args)


@spells("binary_cross_entropy_with_logits")
def _on_logits(args: Arguments) -> Tensor:
    return _cross_entropy(F.binary_cross_entropy_with_logits, args)


def _cross_entropy(loss: Callable[..., Tensor], args: Arguments) -> Tensor:
    """It is linear in the target, between the losses for a target of 0 and of 1."""
    z, target = args["self"], args["target"]
    if_no, if_yes = (loss(z, torch.full_like(z, label), reduction="none") for label in (0, 1))
    if args.get("pos_weight") is not None:
        if_yes = if_yes * args["pos_weight"]
    return _reduced(target * if_yes + (1 - target) * if_no, args)
