"""The network that the detection study trains when it is given none: an AlexNet for 32 × 32."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from knowmat.core.seeding import seeded

_BATCH = 128
_SHIFT = 3


def alexnet(classes: int, width: int, hidden: int) -> nn.Sequential:
    """Five convolutions and three linear layers, on [0, 1] pixels. AlexNet has width 64."""
    sizes = [3, width, 3 * width, 6 * width, 4 * width, 4 * width]
    layers: list[nn.Module] = [_Centre()]
    for i in range(5):
        layers.append(nn.Conv2d(sizes[i], sizes[i + 1], 3, stride=1 if i else 2, padding=1))
        layers += [nn.ReLU(), nn.MaxPool2d(2)] if i in (0, 1, 4) else [nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(4 * sizes[-1], hidden), nn.ReLU()]
    layers += [nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, classes)]
    return nn.Sequential(*layers).eval()


def train(
    pixels: Tensor,
    labels: Tensor,
    *,
    width: int,
    hidden: int,
    epochs: int,
    seed: int,
    on_epoch: Callable[[], None] = lambda: None,
) -> nn.Sequential:
    """An `alexnet` trained on (N, 3, 32, 32) pixels, with flips and shifts.

    Batch norms speed up training and are then folded into the convolutions.
    """
    with seeded(seed), torch.inference_mode(False), torch.enable_grad():
        network = alexnet(int(labels.max()) + 1, width, hidden)
        norms = {
            i: nn.BatchNorm2d(layer.out_channels)
            for i, layer in enumerate(network)
            if isinstance(layer, nn.Conv2d)
        }
        trainee = nn.Sequential(
            *(nn.Sequential(m, norms[i]) if i in norms else m for i, m in enumerate(network))
        )
        trainee.to(pixels.device).train()
        batches = max(len(pixels) // _BATCH, 1)
        optimizer = torch.optim.AdamW(trainee.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 3e-3, total_steps=epochs * batches
        )
        for _ in range(epochs):
            for batch in torch.randperm(len(pixels)).tensor_split(batches):
                optimizer.zero_grad()
                logits = trainee(_augment(pixels[batch]))
                functional.cross_entropy(logits, labels[batch]).backward()
                optimizer.step()
                schedule.step()
            on_epoch()
        trainee.eval().zero_grad()
        for i, norm in norms.items():
            network[i] = fuse_conv_bn_eval(trainee[i][0], norm)  # type: ignore[index]
    return network.eval().requires_grad_(False)


class _Centre(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - 0.5) * 4


def _augment(pixels: Tensor) -> Tensor:
    flip = torch.rand(len(pixels), 1, 1, 1).to(pixels.device) < 0.5
    padded = functional.pad(pixels.flip(3).where(flip, pixels), [_SHIFT] * 4, mode="reflect")
    corners = torch.randint(2 * _SHIFT + 1, (len(pixels), 2)).tolist()
    crops = [p[:, i : i + 32, j : j + 32] for p, (i, j) in zip(padded, corners, strict=True)]
    return torch.stack(crops).contiguous(memory_format=torch.channels_last)
