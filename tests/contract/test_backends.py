"""A back end needs only its class and its line in the table."""

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.contract.backends import BACKENDS
from knowmat.contract.backends.dense import Dense
from tests.support import autograd_matrix, relative


@pytest.fixture
def third(monkeypatch):
    class Third(Dense):
        calls, fits = 0, True

        @staticmethod
        def refusal(x):
            return None if x.dtype == torch.float64 else "needs float64"

        def pull_rows(self, quiver, seeds, out):
            if not Third.fits:
                raise km.TooLarge("The third does not fit.")
            Third.calls += 1
            super().pull_rows(quiver, seeds, out)

    monkeypatch.setattr("knowmat.contract.backends.BACKENDS", [*BACKENDS, ("third", Third)])
    return Third


@pytest.mark.parametrize(("name", "calls"), [("third", 1), ("auto", 1), ("dense", 0)])
def test_it_is_chosen_by_name_or_by_auto(third, name, calls):
    model, x = nn.Linear(5, 3).double(), torch.randn(1, 5).double()
    assert relative(km.matrix(model, x, backend=name).dense(), autograd_matrix(model, x)) < 1e-12
    assert third.calls == calls


def test_an_input_that_it_refuses(third):
    km.matrix(torch.relu, torch.randn(3)).dense()
    assert third.calls == 0
    with pytest.raises(km.InvalidInput, match="backend='third' needs float64"):
        km.matrix(torch.relu, torch.randn(3), backend="third")
    with pytest.raises(km.InvalidInput, match="'auto', 'dense', 'live', 'few_rows' or 'third'"):
        km.matrices(torch.relu, torch.randn(2, 3), backend="fourth")


def test_only_auto_goes_on_when_it_does_not_fit(third):
    third.fits, x = False, torch.ones(3).double()
    assert km.matrix(torch.relu, x).dense()[:, :-1].equal(x.diag())
    with pytest.raises(km.TooLarge, match="third"):
        km.matrix(torch.relu, x, backend="third").dense()
