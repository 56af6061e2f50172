"""Train a small network with and without the knowledge-matrix penalty.

    python examples/train_with_penalty.py

The label depends on 2 of 20 features. The penalty asks that noise move the matrix little.
"""

from typing import NamedTuple

import torch
from torch import nn

import knowmat as km

NOISE = 0.2


class Score(NamedTuple):
    accuracy: float
    movement: float


def samples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(count, 20)
    return x, (x[:, 0] + x[:, 1].abs() > 0.8).long()


def train(strength: float) -> Score:
    torch.manual_seed(0)
    (x, labels), (test, test_labels) = samples(1024), samples(2000)
    moved = test + NOISE * torch.randn_like(test)
    # The penalty needs eval mode. With dropout or batch norm, call model.eval() just before it,
    # and model.train() after.
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(150):
        batch = torch.randint(len(x), (128,))
        clean = x[batch]
        noisy = clean + NOISE * torch.randn_like(clean)
        loss = nn.functional.cross_entropy(model(clean), labels[batch])
        if strength:
            loss = loss + strength * km.penalty(model, clean, noisy)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        accuracy = (model(test).argmax(1) == test_labels).float().mean()
        return Score(float(accuracy), float(km.penalty(model, test, moved)))


def main() -> list[Score]:
    scores = []
    for strength in (0, 0.02):
        scores.append(score := train(strength))
        print(
            f"strength {strength:<5} test accuracy {score.accuracy:.1%}   "
            f"mean ‖M(x + noise) − M(x)‖² {score.movement:.3g}"
        )
    return scores


if __name__ == "__main__":
    main()
