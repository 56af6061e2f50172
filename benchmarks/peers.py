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


def _layouts(model: nn.Module, x: Tensor) -> Iterator[tuple[str, nn.Module, torch.memory_format]]:
    yield "", model, torch.contiguous_format
    if x.ndim == 4:
        last = torch.channels_last
        yield ", channels last", copy.deepcopy(model).to(memory_format=last), last


def torch_func(model: nn.Module, x: Tensor, rows: int) -> Iterator[Setting]:
    """vjp under vmap, times the input."""
    for label, network, layout in _layouts(model, x):
        for chunk in (16, 64, 250) if x.is_cuda else (1, 4, 16):

            def prepare(x, network=network, layout=layout, chunk=chunk):
                _, vjp = torch.func.vjp(network, x.contiguous(memory_format=layout))
                basis = torch.eye(chunk, CLASSES, device=x.device)[:, None]
                return lambda: torch.vmap(vjp)(basis)[0] * x

            yield Setting(f"chunk {chunk}{label}", prepare, rows / chunk)


def torch_func_batched(model: nn.Module, batch: Tensor, rows: int) -> Iterator[Setting]:
    """One vjp of a chunk of samples under vmap over classes; or jacrev under vmap over samples."""
    for label, network, layout in _layouts(model, batch):

        def by_vjp(x, network=network):
            _, vjp = torch.func.vjp(network, x)
            basis = torch.eye(rows, device=x.device)[:, None].expand(-1, len(x), -1)
            return torch.vmap(vjp)(basis)[0] * x

        def by_jacrev(x, network=network):
            return torch.vmap(torch.func.jacrev(lambda z: network(z[None])[0]))(x) * x[:, None]

        for method in (by_vjp, by_jacrev):
            for chunk in (4, 16, 64) if batch.ndim == 4 and not batch.is_cuda else (32, 128, 512):

                def prepare(x, method=method, layout=layout, chunk=chunk):
                    return lambda: method(x[:chunk].contiguous(memory_format=layout))

                name = f"{method.__name__[3:]}, {chunk} samples{label}"
                yield Setting(name, prepare, len(batch) / chunk)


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
