"""Ctrl-C, at any moment, stops a call and leaves PyTorch and the model as they were."""

import contextlib
import signal
import threading
from functools import partial
from inspect import isfunction

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import knowmat as km
from knowmat.core.about import INTERNAL_MEMBERS
from knowmat.trace.record import record
from tests.interrupting import assert_left_as_found, interrupted, moments, state
from tests.support import randomised


class Restless(nn.Module):
    """Changes a buffer, a weight and an attribute in every pass."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += 1
        self.layer.bias.data = self.layer.bias.data / 2
        self.last = self.layer(x)
        return self.last * self.count


@contextlib.contextmanager
def fast_and_loose():
    """A caller with settings of its own."""
    torch.set_float32_matmul_precision("high")
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("cpu"):
            yield
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.mkldnn.matmul.fp32_precision = "none"
        torch.backends.cuda.matmul.fp32_precision = "none"


X = torch.tensor([[0.5, -1.0, 2.0]])


@pytest.mark.parametrize("caller", [contextlib.nullcontext, fast_and_loose])
def test_a_recording(caller):
    model = Restless()
    with caller():
        assert_left_as_found(lambda: record(model, X), model, 100)


def test_a_second_ctrl_c_during_the_cleaning_up():
    model = Restless()

    def stopped(x):
        model(x)
        raise KeyboardInterrupt

    def call():
        with contextlib.suppress(KeyboardInterrupt):
            record(stopped, X)

    found = moments(call)
    cleaning = [m for m in found if m[0].co_name in ("restore", "stop", "undo", "_enter_for_good")]
    before = state(model)
    for moment in cleaning[::3]:
        with contextlib.suppress(AssertionError):  # `call` itself catches it.
            interrupted(call, moment)
        assert state(model) == before, moment


def test_a_long_pass_stops_at_once():
    steps = []

    def model(x):
        for step in range(100):
            steps.append(step)
            if step == 3:
                signal.default_int_handler(signal.SIGINT, None)
            x = x + 1
        return x

    with pytest.raises(KeyboardInterrupt):
        km.matrix(model, X)
    assert steps == [0, 1, 2, 3]


def test_another_thread_goes_on_recording():
    model, inside, go_on, found = (
        randomised(nn.Linear(3, 2)),
        *(threading.Event() for _ in "ab"),
        [],
    )

    def waiting(x):
        inside.set()
        go_on.wait()
        return model(x)

    before = nn.Module._call_impl
    thread = threading.Thread(target=lambda: found.append(record(waiting, X)))
    thread.start()
    inside.wait()
    try:
        for moment in moments(lambda: record(model, X)):
            if moment[0].co_name in ("start", "stop") and moment[2] == "line" and moment[3] == 1:
                interrupted(lambda: record(model, X), moment)
    finally:
        go_on.set()
        thread.join()
    assert [mark.call.module for mark in found[0].marks] == [model, model]
    assert_close(found[0].output.tensor, model(X))
    assert nn.Module._call_impl is before


def test_a_recording_runs_no_finaliser_that_would_swallow_it():
    found = moments(lambda: record(Restless(), X), everywhere=True)
    assert not [code for code, *_ in found if code.co_name == "__del__"]


NETWORK = randomised(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh()))
CALLS = {
    "matrix": lambda: partial(km.matrix, NETWORK, X, rule="tangent"),
    "rows": lambda: partial(km.matrix(NETWORK, X).rows, [1]),
    "matrices": lambda: partial(km.matrices, NETWORK, torch.cat([X, -X])),
    "patching": lambda: partial(km.patching, NETWORK, X, -X, "1"),
    "penalty": lambda: partial(km.penalty, NETWORK, X, seed=0),
    "symmetry": lambda: partial(km.symmetry.permute, NETWORK, X),
    "its result": lambda: partial(km.symmetry.teleport(NETWORK, X), X),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_public_call(name):
    assert_left_as_found(CALLS[name](), NETWORK, 40)


def test_every_public_function_that_runs_a_model_is_guarded():
    guarded = record.__code__
    packages = km, km.symmetry, km.studies
    functions = [getattr(package, name) for package in packages for name in package.__all__]
    functions += [own for name, own in vars(km.KnowledgeMatrix).items() if name[0] != "_"]
    others = {f.__name__ for f in functions if isfunction(f) and f.__code__ is not guarded}
    assert others - set(INTERNAL_MEMBERS) == {"load", "register_rule"}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_does_not_turn_it_into_an_error():
    call = partial(km.matrices, torch.jit.script(NETWORK), X.repeat(3, 1))
    found = moments(call, everywhere=True)
    found = [m for m in found if m[0].co_name == "__torch_dispatch__" and m[2] == "call"]
    assert found
    assert all(interrupted(call, moment) for moment in found)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        km.matrix(torch.jit.script(NETWORK), torch.ones(1, 5))
