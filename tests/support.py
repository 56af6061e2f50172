"""Oracles and model preparation that many tests share."""

import torch
from torch import nn


def relative(actual, expected):
    """Relative error in the Frobenius norm, accumulated in float64."""
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    assert actual.shape == expected.shape
    return float(((actual - expected).norm() / expected.norm()).detach())


def logits_of(output):
    if isinstance(output, dict):
        return output["logits"]
    return output[0] if isinstance(output, tuple | list) else output


def autograd_matrix(model, x, classes=None):
    """[J·diag(x) | Ψ − Jx] from autograd alone."""
    x = x.detach().clone().requires_grad_()
    y = logits_of(model(x.clone())).flatten()
    y = y if classes is None else y[list(classes)]
    rows = torch.stack([torch.autograd.grad(v, x, retain_graph=True)[0].flatten() for v in y])
    rows = rows * x.flatten()
    return torch.cat([rows, (y - rows.sum(1))[:, None]], 1).detach()


@torch.no_grad()
def randomised(model, shape=None, seed=0, like=None):
    """Redraw every parameter, and calibrate batch norms on noise of `shape` (one sample's).

    Default initialisation zeroes whole branches and heads, which would make a test vacuous. A very
    deep network stays at order 1 only near its calibration data, which `like`, a batch, joins.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, p in model.named_parameters():
        if sum(n > 1 for n in p.shape) > 1 or (p.ndim > 1 and name.endswith("weight")):
            fan_in = p[0].numel() if len(p) > 1 or name.endswith("weight") else p.shape[-1]
            p.normal_(0, (1.5 / fan_in) ** 0.5, generator=generator)
        elif "bias" in name:
            p.normal_(0, 0.1, generator=generator)
        else:
            p.uniform_(0.5, 1.0, generator=generator)
    model.eval()
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    if norms and shape is not None:
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.training, norm.momentum = True, 1.0
        noise = torch.randn(4, *shape, generator=generator).to(next(model.parameters()))
        model(noise if like is None else torch.cat([like, noise[1:]]))
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.training, norm.momentum = False, momentum
            if norm.running_var is not None:
                norm.running_var.clamp_(min=0.2 * float(norm.running_var.mean()))
    return model


def assert_every_cut_gives_the_logits(M, tolerance):
    """`residual` takes in the cut at each layer that `through` returns."""
    assert len(M.through(*M.layers)) > 1
    assert M.residual < tolerance
    assert (sum(M.biases().values()) - M.bias).abs().max() < tolerance * M.logits.abs().max()


def maps_by_depth(matrix):
    """What the heat maps of the matrix's first input are made from."""
    return matrix.inside.maps(torch.arange(matrix.shape[0]))[0]


def is_replayed(matrix):
    """Whether a prepared model made it with no recording. Only then has it weights of its own."""
    return matrix.inside.traced.trace.fingerprint is not None
