import torch
from torch import nn


def filled(model):
    """Weights that are the same on every machine."""
    with torch.no_grad():
        for number, tensor in enumerate(model.parameters()):
            steps = torch.arange(tensor.numel()) ** 2 * 7 + 5 * number
            tensor.copy_(((steps % 23 - 10) / 16).view(tensor.shape))
    return model.eval()


def cnn():
    layers = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten()
    return filled(nn.Sequential(*layers, nn.Linear(12, 6), nn.ReLU(), nn.Linear(6, 3)))


def mlp():
    return filled(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)))
