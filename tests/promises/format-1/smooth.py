import runpy

import torch
from torch import nn

filled = runpy.run_path("models.py")["filled"]
STEP = 0.125


def cnn():
    layers = nn.Conv2d(3, 3, 3), nn.Sigmoid(), nn.Flatten()
    return filled(nn.Sequential(*layers, nn.Linear(12, 6), nn.ReLU(), nn.Linear(6, 3)))


def mlp():
    return filled(nn.Sequential(nn.Flatten(), nn.Linear(48, 5), nn.Sigmoid(), nn.Linear(5, 3)))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(3, 2), nn.Linear(2, 2)

    def forward(self, a, b):
        return (self.left(a) + self.right(b)).sigmoid()


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(7, 4), nn.Linear(4, 12), nn.Linear(4, 3)

    def forward(self, ids):
        x = self.words(ids)
        q, k, v = self.mix(x).chunk(3, -1)
        return self.head((x + torch.softmax(q @ k.mT, -1) @ v).sigmoid())


def pair():
    return filled(Pair())


def attending():
    return filled(Attending())


def brighten(model, pixels, labels):
    return (pixels + STEP).clamp(0, 1)
