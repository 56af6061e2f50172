"""Jobs over many inputs prepare by themselves, and give what each input gives alone."""

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

import knowmat as km
from knowmat.trace.replay.template import Template
from tests.inside.models import language_model
from tests.support import autograd_matrix, randomised

pytestmark = pytest.mark.filterwarnings("error")
COUNT = 48


class Counted(nn.Module):
    """It branches, so each sample takes a pass of its own."""

    def __init__(self, ways=2):
        super().__init__()
        self.layers, self.ways = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3)), ways
        calls = self.calls = []
        self.count = lambda: calls.append(1)

    def forward(self, x):
        self.count()
        return self.layers(x) * (1 + int(x.argmax() % self.ways))


def case(ways=2):
    return randomised(Counted(ways)).double(), torch.randn(COUNT, 8).double()


JOBS = {
    "matrices": lambda m, x: km.matrices(m, x),
    "a tuple": lambda m, x: km.matrices(m, (x,)),
    "attribution": lambda m, x: km.Attribution(m).attribute(x, 1),
    "heat maps": lambda m, x: km.Attribution(m, heatmap=True).attribute(x, 1),
    "detector": lambda m, x: km.detect.represent(m, x, "biases"),
    "patching": lambda m, x: km.patching(m, x * 2, x, "layers.1")["layers.1"].transpose(0, 1),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_runs_the_model_less_often_than_it_has_samples(name):
    (model, batch), job = case(), JOBS[name]
    found = job(model, batch)
    assert len(model.calls) < COUNT / 2
    assert_close(found, torch.cat([job(model, part) for part in batch.split(3)]))


def test_texts():
    model, ids = language_model("gpt2"), torch.randint(40, (20, 5))
    found = km.matrices(model, {"input_ids": ids}, [1, 2], at=-1)
    assert_close(
        found, torch.stack([km.matrix(model, i, [1, 2], at=-1).dense() for i in ids[:, None]])
    )


@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_see_every_sample(is_global):
    (model, batch), seen = case(), []
    relu = model.layers[1]
    register = register_module_forward_hook if is_global else relu.register_forward_hook
    with register(lambda module, _, out: seen.append(out) if module is relu else None):
        km.matrices(model, batch)
    seen = list(seen)
    assert_close(torch.cat(seen), model.layers[:2](batch))


def test_a_budget_has_no_room_for_copies():
    model, batch = case()
    km.matrices(model, batch, max_memory=10**8)
    assert len(model.calls) == COUNT


@pytest.mark.parametrize("spectrum", [False, True])
def test_what_cannot_be_replayed_is_right_and_gets_no_warning(spectrum):
    counted, batch = case(8)
    model = (lambda x: counted(torch.fft.fft(x).real)) if spectrum else counted
    expected = torch.stack([autograd_matrix(model, x) for x in batch.split(1)])
    assert_close(km.matrices(model, batch), expected)


def test_compute_prepares_once_for_all_its_tasks(tmp_path):
    model, batch = case()
    store = km.compute(model, batch, tmp_path, inside=True, progress=False)
    assert len(model.calls) < COUNT / 2
    expected = [autograd_matrix(model, x) for x in batch.split(1)]
    assert_close([store[name].dense() for name in store], expected)


def test_weights_that_are_too_large_are_not_copied(monkeypatch):
    monkeypatch.setattr("knowmat.trace.replay.jobs.free_memory", lambda _: 10_000)
    model, batch = case()
    km.matrices(model, batch)
    assert len(model.calls) == COUNT


def test_inputs_that_all_branch_otherwise_cost_few_replays(monkeypatch):
    runs, real = [], Template.run
    monkeypatch.setattr(Template, "run", lambda *given: runs.append(given[0]) or real(*given))
    batch = torch.arange(1.0, 61).double()[:, None]
    km.matrices(lambda x: x * int(x.long()), batch)
    assert len(set(runs)) == 1 and len(runs) <= 10


def peeking(x):
    """It reads its input with no sign, and branches so that each sample has a pass."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        factor = 2 if x[0, 0] > 50 else 1
    return x * factor if x.sum() > -99 else x


@pytest.mark.parametrize("name", ["matrices", "a tuple", "heat maps", "compute"])
def test_a_job_starts_again_if_a_replay_turns_out_wrong(name, tmp_path, monkeypatch):
    batch = torch.rand(COUNT, 3).double()
    batch[8:24, 0] += 100
    if name == "compute":
        monkeypatch.setattr("knowmat.runs.cost.BUNDLE_COUNT", 4)
        store = km.compute(peeking, batch, tmp_path, inside=True, progress=False)
        found = torch.stack([store[name].dense() for name in store])
        name = "matrices"
    else:
        found = JOBS[name](peeking, batch)
    assert_close(found, torch.cat([JOBS[name](peeking, part) for part in batch.split(1)]))
