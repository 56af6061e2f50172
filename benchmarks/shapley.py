"""Columns from a background beside other tools' attributions, against exact Shapley values.

    python -m benchmarks.shapley [--rows N] [--background N]

The exact values are interventional: a feature that is left out takes its value from each row of the
background in turn. Every subset of the features is enumerated, in float64. r is Pearson's, over all
held-out rows, outputs and features. The miss is how far a row's attributions are from summing to
its output less the background's mean output, as a share of that difference; both are mean sizes.
"""

import argparse
import copy
import math
import time
import warnings
from collections.abc import Callable

import numpy as np
import shap
import torch
import torch.nn.functional as F
from captum.attr import DeepLiftShap
from sklearn.datasets import load_diabetes, load_wine
from torch import Tensor, nn

import knowmat as km

WIDTH = 64
TABLES = {
    "diabetes": lambda: load_diabetes(return_X_y=True, scaled=False),
    "wine": lambda: load_wine(return_X_y=True),
}
NETWORKS = {
    "ReLU": lambda: [nn.ReLU()],
    "layer norm and GELU": lambda: [nn.LayerNorm(WIDTH), nn.GELU()],
}


class Network(nn.Module):
    """It takes the raw table. Each activation is a module of its own, as the deep methods need."""

    def __init__(self, table: Tensor, outputs: int, between: Callable[[], list[nn.Module]]) -> None:
        super().__init__()
        self.register_buffer("mean", table.mean(0))
        self.register_buffer("spread", table.std(0))
        self.layers = nn.Sequential(
            nn.Linear(table.shape[1], WIDTH),
            *between(),
            nn.Linear(WIDTH, WIDTH),
            *between(),
            nn.Linear(WIDTH, outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x - self.mean) / self.spread)


def trained(network: str, x: Tensor, y: Tensor) -> Network:
    torch.manual_seed(0)
    regression = y.is_floating_point()
    model = Network(x, 1 if regression else int(y.max()) + 1, NETWORKS[network])
    loss = F.mse_loss if regression else F.cross_entropy
    optimiser = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(200):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return model.eval().requires_grad_(False)


def quality(model: Network, x: Tensor, y: Tensor) -> str:
    if y.is_floating_point():
        return f"R² {1 - F.mse_loss(model(x), y) / y.var(correction=0):.2f}"
    return f"accuracy {(model(x).argmax(1) == y).float().mean():.2f}"


def enumerated(model: nn.Module, rows: Tensor, background: Tensor) -> Tensor:
    """Shapley values, as (rows, outputs, features) like each method's."""
    d = rows.shape[1]
    subsets = (torch.arange(2**d)[:, None] >> torch.arange(d) & 1).bool()
    # A subset's worth counts for its members, as what they joined, and against the others.
    share = torch.tensor([1 / (d * math.comb(d - 1, size)) for size in range(d)], dtype=rows.dtype)
    sizes = subsets.sum(1, keepdim=True)
    weights = torch.where(subsets, share[sizes - 1], -share[sizes % d])

    def worths(row: Tensor) -> Tensor:
        parts = subsets[:, None].split(32)
        return torch.cat([model(torch.where(part, row, background)).mean(1) for part in parts])

    return torch.stack([worths(row).T @ weights for row in rows])


def ours(model: Network, rows: Tensor, background: Tensor) -> Tensor:
    return km.matrices(model, rows, baseline=background)[..., :-1]


def plain(model: Network, rows: Tensor, background: Tensor) -> Tensor:
    """It is measured from 0 and leaves the rest to its last column, so it misses this sum."""
    return km.matrices(model, rows)[..., :-1]


def deep_lift_shap(model: Network, rows: Tensor, background: Tensor) -> Tensor:
    """All pairs of a row and a background row go in one batch."""
    method, outputs = DeepLiftShap(model), range(model.layers[-1].out_features)
    return torch.stack([method.attribute(rows, background, target=i) for i in outputs], 1).detach()


def deep_explainer(model: Network, rows: Tensor, background: Tensor) -> Tensor:
    """Its own check of the sum is off: it takes time, and raises where the sum is missed."""
    values = shap.DeepExplainer(model, background).shap_values(rows, check_additivity=False)
    return torch.from_numpy(values).mT


def kernel_explainer(model: Network, rows: Tensor, background: Tensor) -> Tensor:
    """Its default number of subsets, which for ten features is all. No feature is dropped."""
    np.random.seed(0)
    explainer = shap.KernelExplainer(
        lambda x: model(torch.from_numpy(x).float()).numpy(), background.numpy()
    )
    return torch.from_numpy(explainer.shap_values(rows.numpy(), l1_reg=False, silent=True)).mT


METHODS = {
    "knowmat, from the background": ours,
    "knowmat, plain matrix": plain,
    "Captum's DeepLiftShap": deep_lift_shap,
    "SHAP's DeepExplainer": deep_explainer,
    "SHAP's KernelExplainer": kernel_explainer,
}


def timed(
    method: Callable, model: Network, rows: Tensor, background: Tensor
) -> tuple[Tensor, float]:
    """The result and the best time of up to five calls, after a small one to warm up."""
    model, times = copy.deepcopy(model), []
    with warnings.catch_warnings(action="ignore"):
        method(model, rows[:2].clone(), background)
        while len(times) < 5 and sum(times) < 1:
            start = time.perf_counter()
            values = method(model, rows.clone(), background)
            times.append(time.perf_counter() - start)
    return values.double(), min(times)


def compare(model: Network, rows: Tensor, background: Tensor) -> None:
    precise = copy.deepcopy(model).double()
    exact = enumerated(precise, rows.double(), background.double())
    difference = precise(rows.double()) - precise(background.double()).mean(0)
    torch.testing.assert_close(exact.sum(2), difference)
    print("| Method | r | Miss of the sum | Milliseconds |\n|---|---|---|---|")
    for name, method in METHODS.items():
        values, seconds = timed(method, model, rows, background)
        assert values.shape == exact.shape
        r = np.corrcoef(values.flatten(), exact.flatten())[0, 1]
        miss = (values.sum(2) - difference).abs().mean() / difference.abs().mean()
        print(f"| {name} | {r:.3f} | {miss:.2g} | {1000 * seconds:,.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20, help="held-out rows to explain")
    parser.add_argument("--background", type=int, default=50, help="training rows to start from")
    options = parser.parse_args()
    if not (2 <= options.rows <= 44 and 2 <= options.background <= 134):
        parser.error("the wine table has room for 2 to 44 --rows, and a --background of 2 to 134")
    for table, load in TABLES.items():
        x, y = map(torch.from_numpy, load())
        x = x.float()
        if y.is_floating_point():
            y = ((y - y.mean()) / y.std()).float()[:, None]
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
        held, train = order[: len(x) // 4], order[len(x) // 4 :]
        for network in NETWORKS:
            model = trained(network, x[train], y[train])
            print(f"\n{table}, {network}: held-out {quality(model, x[held], y[held])}\n")
            compare(model, x[held[: options.rows]], x[train[: options.background]])


if __name__ == "__main__":
    main()
