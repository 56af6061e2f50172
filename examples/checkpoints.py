"""Follow one input's knowledge matrix while a small network trains."""

import copy

import torch
from torch import nn

import knowmat as km

torch.manual_seed(0)
points = torch.randn(512, 8)
labels = (points[:, 0] * points[:, 1] > 0).long()  # Only the first two columns matter.
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
optimiser = torch.optim.Adam(model.parameters(), 0.01)
x = torch.ones(8)

# A matrix computes its rows from the weights on demand, so each checkpoint gets its own copy.
start = km.matrix(copy.deepcopy(model), x)
for step in range(1, 201):
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(points), labels).backward()
    optimiser.step()
    if step % 50 == 0:
        now = km.matrix(copy.deepcopy(model), x)
        columns = now.centered()[1, :-1].abs()
        print(
            f"step {step}: moved {km.displacement(start, now).d_matrix:.1f}, "
            f"{columns[:2].sum() / columns.sum():.0%} of the evidence in the two real columns"
        )
