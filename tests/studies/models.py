"""Tiny networks and photographs for the tests of studies."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from tests.support import randomised

SOURCE = """
import torch
from torch import nn

def build():
    layers = nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(36, 8), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(8, 5))
"""


def network(seed=0, classes=5, width=4):
    """On (N, 3, 8, 8), in float64. With the default sizes it takes the weights of `SOURCE`."""
    layers = nn.Conv2d(3, width, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(9 * width, 8), nn.ReLU()
    return randomised(nn.Sequential(*layers, nn.Linear(8, classes)), seed=seed).double()


def images(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(count, 3, 8, 8, generator=generator, dtype=torch.float64)


def files(folder, count=6):
    """Write `SOURCE` and `count` pictures; return the model's name and the pictures' folder."""
    (folder / "net.py").write_text(SOURCE)
    (folder / "pictures").mkdir()
    for i, image in enumerate(images(count)):
        pixels = np.uint8(image.permute(1, 2, 0).numpy() * 255)
        Image.fromarray(pixels).save(folder / "pictures" / f"{i}.png")
    return f"{folder / 'net.py'}:build", folder / "pictures"
