"""The self-check has to fail when the computation is wrong."""

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.contract import dense
from knowmat.contract.live.program import Program
from tests.contract.test_live import wide_network


def swap_columns(out):
    out[..., [3, 50]] = out[..., [50, 3]]


def nudge(out):
    out[:, 1] *= 1.001


def poison(out):
    out[:, 1, 5] = torch.nan


USES = {
    "rows": lambda M: M.rows([0, 1]),
    "dense through the cut": lambda M: M.dense(),
    "factors": lambda M: list(M._slope.body()),
    "product": lambda M: torch.ones(2, 300).tril(200) @ M,
}


@pytest.mark.parametrize("backend", ["dense", "live"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("corrupt", [swap_columns, nudge, poison])
def test_a_corrupted_block_is_caught(backend, use, corrupt, monkeypatch):
    owner, name = (dense, "pull_rows") if backend == "dense" else (Program, "run")
    real = getattr(owner, name)

    def corrupted(first, seeds, out, budget):
        result = real(first, seeds, out, budget)
        corrupt(out)
        return result

    # With equal inputs a swap keeps every row sum, and only the probe can see it.
    x = torch.randn(1, 3, 20, 21)
    x.view(-1)[50] = x.view(-1)[3]
    M = km.matrix(wide_network(), x, backend=backend)
    USES[use](M)
    monkeypatch.setattr(owner, name, corrupted)
    with pytest.raises(km.Inexact, match="probe" if corrupt is swap_columns else "rounding"):
        USES[use](M)


def test_cancellation_inside_the_network_warns_but_is_no_error():
    M = km.matrix(lambda x: (x + 1e6) - 1e6, torch.tensor([0.3, 0.7]))
    with pytest.warns(RuntimeWarning, match="Rounding explains it"):
        M.dense()
    assert 1e-3 < M.residual < 0.1


def test_large_rounding_names_the_steepest_layer():
    model = nn.Sequential(nn.Linear(50, 20), nn.Sigmoid())
    x = 100 * torch.randn(50)
    model[0].bias.data = 1e-4 - model[0].weight.data @ x
    with pytest.warns(RuntimeWarning, match=r"steepest layer is `sigmoid` in module '1'"):
        km.matrix(model, x).dense()
