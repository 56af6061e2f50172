"""Other ways to the same matrix. Each setting computes a slice, and says how much of the whole."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from captum.attr import InputXGradient
from torch import Tensor, nn

CLASSES = 1000


@dataclass(frozen=True)
class Setting:
    """`prepare(x)` runs once for a matrix, and returns work that has to run `repeats` times."""

    name: str
    prepare: Callable[[Tensor], Callable[[], object]]
    repeats: float


def layouts(model: nn.Module, x: Tensor) -> Iterator[tuple[str, nn.Module, torch.memory_format]]:
    yield "", model, torch.contiguous_format
    if x.ndim == 4:
        last = torch.channels_last
        yield ", channels last", copy.deepcopy(model).to(memory_format=last), last


def torch_func(model: nn.Module, x: Tensor, rows: int) -> Iterator[Setting]:
    """vjp under vmap, times the input."""
    for label, network, layout in layouts(model, x):
        for chunk in (16, 64, 250) if x.is_cuda else (4, 16):

            def prepare(x, network=network, layout=layout, chunk=chunk):
                _, vjp = torch.func.vjp(network, x.contiguous(memory_format=layout))
                basis = torch.eye(chunk, CLASSES, device=x.device)[:, None]
                return lambda: torch.vmap(vjp)(basis)[0] * x

            yield Setting(f"torch.func, chunk {chunk}{label}", prepare, rows / chunk)


def fastest(model: nn.Module, x: Tensor, rows: int) -> Iterator[Setting]:
    """`torch_func`, a loop over `autograd.grad`, and batched gradients."""
    yield from torch_func(model, x, rows)
    for label, network, layout in layouts(model, x):
        for chunk in (1, 8):

            def prepare(x, network=network, layout=layout, chunk=chunk):
                z = x.clone(memory_format=layout).requires_grad_()
                y, basis = network(z), torch.eye(chunk, CLASSES, device=x.device)[:, None]
                options = {"retain_graph": True, "is_grads_batched": chunk > 1}
                return lambda: torch.autograd.grad(y, z, basis.squeeze(0), **options)[0] * x

            name = "loop" if chunk == 1 else f"batched gradients, chunk {chunk}"
            yield Setting(name + label, prepare, rows / chunk)


def captum(model: nn.Module, x: Tensor, rows: int) -> Iterator[Setting]:
    """InputXGradient takes one target for each sample, so a sample is repeated for each row."""
    warnings.filterwarnings("ignore", "Input Tensor 0 did not already require")
    attribute = InputXGradient(model).attribute
    for chunk in (16, 64) if x.is_cuda or len(x) > 1 else (1, 4):

        def prepare(x, chunk=chunk):
            copies = x[:1].repeat_interleave(chunk, 0)
            return lambda: attribute(copies, target=[row % rows for row in range(chunk)])

        yield Setting(f"batch {chunk}", prepare, len(x) * rows / chunk)


def probing(model: nn.Module, x: Tensor, rows: int) -> Iterator[Setting]:
    """One forward pass for each column. The plain model stands in for the frozen one."""
    for chunk in (64, 256) if x.is_cuda or len(x) > 1 else (1, 4):

        def prepare(x, chunk=chunk):
            probes = (torch.eye(chunk, x[0].numel(), device=x.device) * x[0].flatten()).view(
                chunk, *x.shape[1:]
            )
            return torch.no_grad()(lambda: model(probes))

        yield Setting(f"batch {chunk}", prepare, (x.numel() + len(x)) / chunk)
