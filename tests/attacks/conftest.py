import numpy as np
import pytest
import torch
from torch import nn


@pytest.fixture(scope="session")
def digits():
    """A trained CNN on [0, 1] pixels, and 200 held-out handwritten digits that it gets right."""
    datasets = pytest.importorskip("sklearn.datasets")
    images, labels = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    x = torch.tensor(images[order] / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    y = torch.tensor(labels[order])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(1, 8, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(72, 32), nn.ReLU(), nn.Linear(32, 10)),
        )
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for batch in torch.randint(400, len(x), (200, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
    model.eval().zero_grad()
    right = (model(x[:400]).argmax(1) == y[:400]).nonzero()[:200, 0]
    return model, x[right], y[right]
