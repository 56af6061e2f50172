"""The networks that are audited when the user names none."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Network(nn.Module):
    """Batch norm, max pooling, a residual sum and a concatenation."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.residual = nn.Conv2d(8, 8, 3, padding=1)
        self.branch = nn.Conv2d(8, 4, 1)
        self.head = nn.Linear(12, 5)

    def forward(self, x: Tensor) -> Tensor:
        h = F.max_pool2d(self.stem(x), 2)
        h = F.relu(h + self.residual(h))
        return self.head(torch.cat([h, F.leaky_relu(self.branch(h), 0.1)], 1).mean((2, 3)))


def examples(seed: int) -> list[tuple[nn.Module, Tensor]]:
    """A convolutional network, and a perceptron for the claims that exclude max pooling."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**64)
        network = _Network()
        network(torch.randn(4, 3, 8, 8))  # Moves the batch norm's statistics off their defaults.
        widths = zip((6, 24, 24), (24, 24, 24), strict=True)
        hidden = [layer for pair in widths for layer in (nn.Linear(*pair), nn.ReLU())]
        perceptron = nn.Sequential(*hidden, nn.Linear(24, 3))
        return [(network.eval(), torch.randn(1, 3, 8, 8)), (perceptron.eval(), torch.randn(1, 6))]
