"""A result on a pass that its example did not take: the original's function, or a refusal."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from knowmat.symmetry import fold, permute, rescale, teleport, widen
from tests.support import randomised, relative
from tests.symmetry.test_programs import STEPS, Program
from tests.symmetry.test_symmetry import ALL, noise
from tests.symmetry.zoo import Custom, built, conv, mlp

pytestmark = pytest.mark.filterwarnings("ignore:The model does not use")

REFUSALS = km.UnsupportedOperation, km.TrainingMode


class Branching(nn.Module):
    """Ends in `usual`, but in `other` for a long batch, a keyword or training mode."""

    def __init__(self, usual, other):
        super().__init__()
        self.usual, self.other = usual, other
        self.first, self.norm = nn.Linear(3, 6), nn.BatchNorm1d(6)
        self.head, self.spare = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x, otherwise=False):
        end = self.other if otherwise or len(x) > 4 or self.training else self.usual
        return end(self, self.first(x))

    def spare_logits(self, x):
        return self.spare(hidden(self, self.first(x)))


def hidden(m, z):
    return m.norm(z).relu()


def usual(m, z):
    return m.head(hidden(m, z))


def discards_a_head(m, z):
    h = hidden(m, z)
    return [m.head(h), m.spare(h)][0]


BRANCHES = {
    "another head": (usual, lambda m, z: m.spare(hidden(m, z))),
    "the features": (usual, hidden),
    "another activation": (usual, lambda m, z: m.head(m.norm(z).tanh())),
    "no norm": (usual, lambda m, z: m.head(z.relu())),
    "before the norm": (usual, lambda m, z: usual(m, z) + z[:, :1]),
    "a layer twice": (usual, lambda m, z: m.head(usual(m, z))),
    "a weight": (usual, lambda m, z: usual(m, z) * m.first.weight[0, 0]),
    "a number": (usual, lambda m, z: usual(m, z) * z[0, 0].item()),
    "a discarded head": (discards_a_head, lambda m, z: m.spare(hidden(m, z))),
    "another bound": tuple(lambda m, z, b=b: m.head(m.norm(z).clamp(min=b)) for b in (0, 0.5)),
    "another axis": tuple(lambda m, z, a=a: m.head(hidden(m, z).flip(a)) for a in (0, 1)),
    "another index": tuple(
        lambda m, z, k=k: m.head(hidden(m, z)[:, torch.arange(6).roll(k)]) for k in (0, 1)
    ),
}


def branching(ends):
    return randomised(Branching(*ends).double(), (3,))


def same_or_refused(new, model, *args, **kwargs):
    """True if `new` gives the model's output, and False if it refuses."""
    try:
        found = new(*args, **kwargs)
    except REFUSALS:
        return False
    assert relative(found, model(*args, **kwargs)) < 1e-10
    return True


@pytest.mark.parametrize("branch", BRANCHES)
def test_another_shape_keyword_or_mode(branch):
    model, x = branching(BRANCHES[branch]), noise(4, 3)
    wrapped = {"fold in a wrapper": lambda model, x: fold(teleport(model, x), x)}
    for name, symmetry in (ALL | wrapped).items():
        if name == "widen" and branch in ("another axis", "another index"):
            continue  # It refuses the example.
        new = symmetry(model.eval(), x[:1])
        same_or_refused(new, model, noise(5, 3))
        same_or_refused(new, model, x, otherwise=True)
        for module in (model, *new.modules()):
            module.training = isinstance(module, Branching)  # The norm stays in eval mode.
        same_or_refused(new, model, x)
        assert same_or_refused(new.eval(), model.eval(), x), name


@pytest.mark.parametrize("name", ["teleport", "permute", "rescale"])
def test_the_refusal_names_the_layer_and_outlasts_copies_and_other_symmetries(name):
    model, x = branching(BRANCHES["another head"]), noise(1, 3)
    new = ALL[name](model, x)
    for other in (new, copy.deepcopy(new), fold(new, x), ALL["deepen"](new, x), rescale(new, x)):
        with pytest.raises(km.UnsupportedOperation, match=r"`linear` with '(model.)*spare.weight'"):
            other(noise(5, 3))
    inner = getattr(new, "model", new)
    with pytest.raises(km.UnsupportedOperation, match=r"`linear` with 'spare.weight'"):
        inner.spare_logits(x)
    with pytest.raises(km.UnsupportedOperation, match="not used on the symmetry's example"):
        inner.spare(hidden(inner, inner.first(x)))


def test_another_rank_with_the_same_calls_is_refused():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2)
    model = randomised(nn.Sequential(*layers).double(), (4,))
    moved = [symmetry(model, noise(1, 4)) for symmetry in ALL.values()]
    # With three axes the norm runs over another one.
    assert {same_or_refused(new, model, noise(2, 4, 4)) for new in moved} == {True, False}


class Two(Program):
    def forward(self, x):
        self.steps = self.programs[len(x) > 2]
        return super().forward(x)


@settings(max_examples=8)
@example([("reorder", 0, 1, 4), ("relu", 1, 2, 4), ("rows", 1, 2, 3)], 1, ("relu", 0, 2, 4))
@example([("mean", 0, 2, 3)], 0, ("mean", 1, 2, 3))
@given(st.lists(STEPS, min_size=1, max_size=4), st.integers(0, 3), STEPS)
def test_any_program_with_one_step_changed(steps, place, changed):
    model = Two(steps)
    model.programs = steps, [*steps[:place], changed, *steps[place + 1 :]]
    model, x = randomised(model.double(), (2, 4, 4)), noise(3, 2, 4, 4)
    for symmetry in ALL.values():
        try:
            new = symmetry(model, x[:1])
        except km.UnsupportedOperation as error:
            assert "can change nothing" in str(error)
            continue
        with torch.no_grad():
            assert same_or_refused(new, model, x[1:])
            same_or_refused(new, model, x)


@pytest.mark.parametrize("kind", ["mlp", "residual", "reused", "grouped"])
@pytest.mark.parametrize("name", ["teleport", "permute", "widen", "deepen"])
def test_batch_statistics_give_the_same_function_and_the_same_running_ones(kind, name):
    model, x = built(kind), noise(4, 3, 8, 8)
    new = ALL[name](model, x[:1])
    found = new.train()(x)
    assert relative(found, model.train()(x)) < 1e-10
    found.sum().backward()
    assert all(p.grad is not None for p in new.parameters())
    assert relative(new.eval()(x), model.eval()(x)) < 1e-10


@pytest.mark.parametrize("chain", [[rescale], [fold], [teleport, fold], [rescale, teleport]])
def test_batch_statistics_are_refused_and_leave_no_trace(chain):
    model, x = built("residual"), noise(4, 3, 8, 8)
    new = model
    for symmetry in chain:
        new = symmetry(new, x[:1])
    with pytest.raises(REFUSALS, match="eval mode"):
        new.train()(x)
    assert relative(new.eval()(x), model(x)) < 1e-10


@pytest.mark.parametrize(
    ("symmetry", "dropout", "served"),
    [(teleport, nn.Dropout, True), (widen, nn.Dropout, False), (rescale, nn.AlphaDropout, False)],
)
def test_dropout_in_training_mode(symmetry, dropout, served):
    model, x = randomised(mlp().insert(2, dropout()).double()), noise(4, 6)
    new = symmetry(model, x).train()
    torch.manual_seed(1)
    expected = model.train()(x)
    torch.manual_seed(1)
    if served:
        assert relative(new(x), expected) < 1e-10
    else:
        with pytest.raises(km.TrainingMode):
            new(x)


@pytest.mark.parametrize("name", ["permute", "rescale", "widen", "fold"])
def test_a_branch_that_leaves_the_neurons_alone_is_served(name):
    def other(m, z):
        return F.log_softmax(m.spare(m.head(hidden(m, z) / len(z))), 1)

    model, x = branching((usual, other)), noise(5, 3)
    new, seen = ALL[name](model, x[:1]), []
    assert inspect.signature(new.forward) == inspect.signature(model.forward)
    assert same_or_refused(new, model, x) and same_or_refused(new, model, x=x[:2], otherwise=True)
    new.first.register_forward_hook(lambda *call: seen.append(call[2].softmax(1).max().item()))
    assert same_or_refused(new, model, x[:3]) and len(seen) == 1


@pytest.mark.parametrize("name", ["teleport", "rescale"])
def test_a_gate_as_large_as_its_map_on_the_example_serves_larger_images(name):
    def forward(m, x):
        h = m.stem(x).relu()
        return m.head((m.gate(h.mean((2, 3), keepdim=True)).relu() * h).mean((2, 3)))

    model = Custom(forward, stem=conv(3, 6), gate=conv(6, 6, 1), head=nn.Linear(6, 2))
    model = randomised(model.double())
    assert same_or_refused(ALL[name](model, noise(1, 3, 1, 1)), model, noise(2, 3, 4, 4))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_function_transforms_and_exports_pass_through_the_check():
    model, x = built("raw"), noise(2, 1, 3, 8, 8)
    new = permute(model, x[0])
    found, expected = (torch.vmap(torch.func.jacrev(m))(x) for m in (new, model))
    assert relative(found, expected) < 1e-10
    for other in (torch.export.export(new, (x[0],)).module(), torch.jit.trace(new, x[0])):
        assert same_or_refused(other, model, x[1])


def test_the_check_can_be_removed():
    new, x = fold(built("residual"), noise(1, 3, 8, 8)), noise(2, 3, 8, 8)
    expected = new(x)
    del new.forward
    assert torch.equal(new.train()(x), expected)


def test_a_released_wrapper_refuses_batch_statistics_that_would_change_it():
    file = Path(__file__).parents[1] / "promises" / "format-1" / "symmetries.pickle"
    twins, x = pickle.loads(file.read_bytes()), torch.randn(5, 3, 4, 4)
    for name in ("teleport", "fold"):
        with pytest.raises(km.TrainingMode):
            twins[name].train()(x)
    torch.testing.assert_close(twins["deepen"].train()(x), twins["permute"].train()(x))


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head, self.text = nn.Linear(3, 6), nn.Linear(6, 2), nn.Linear(3, 2)
        self.prototypes = nn.Parameter(torch.randn(6, 2))

    def body(self, x):
        return self.first(x).relu()

    def forward(self, x):
        return self.head(self.body(x))

    def embed(self, x):
        return self.body(x) @ self.prototypes

    def chances(self, x):
        return self.head(self.body(x)).softmax(1)

    def encode_text(self, x):
        return self.text(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("symmetry", [permute, rescale, widen])
def test_other_methods_give_the_originals_output_or_refuse(symmetry):
    model, x = randomised(Embedder()).double(), torch.randn(2, 3).double()
    twin = symmetry(model, x)
    for result in twin, pickle.loads(pickle.dumps(twin)):
        with pytest.raises(km.UnsupportedOperation, match="another path"):
            result.embed(x)
        assert relative(result.chances(x), model.chances(x)) < 1e-12
        assert result.encode_text(x).equal(model.encode_text(x))
    del twin.forward
    assert relative(torch.jit.script(twin)(x), model(x)) < 1e-12
