"""Large tapes, shown on small models with the limits lowered."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import knowmat as km
from knowmat.quiver import FrozenWeights, MatMul, Scale
from knowmat.quiver.biases import written_out
from knowmat.trace import room
from knowmat.trace.record import record
from knowmat.trace.rules.base import Context
from tests.support import autograd_matrix, is_replayed

RULES = ["chord", "paper", "tangent", "hybrid", "secant"]


class Layer(nn.Module):
    """As in Llama."""

    def __init__(self, in_place=False):
        super().__init__()
        self.in_place, self.runs = in_place, []
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        self.runs.append(1)
        q, k, v = self.qkv(normed(x)).view(1, -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = normed(x := x + self.out(mixed.transpose(1, 2).flatten(2)))
        gate = F.silu(self.gate(h), inplace=self.in_place)
        return x + self.down(gate.mul_(self.up(h)) if self.in_place else gate * self.up(h))


def normed(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


def stack(count, in_place=False):
    return nn.Sequential(*(Layer(in_place) for _ in range(count))).double()


def matrix(model, x, rule, **options):
    options |= {"baseline": 0.3} if rule == "secant" else {"rule": rule}
    return km.matrix(model, x, classes=[47, 43], **options)


@pytest.fixture
def as_if_large(monkeypatch):
    def switch():
        monkeypatch.setattr(room, "_LARGE_VALUE", 0)
        monkeypatch.setattr(room, "LARGE_TAPE", 0)
        monkeypatch.setattr("knowmat.trace.rules.base.LARGE", 0)
        monkeypatch.setattr("knowmat.trace.assemble.LARGE", 0)
        monkeypatch.setattr("knowmat.trace.rules.fused_attention.LEAST_WEIGHTS", 0)

    return switch


def all_views(M):
    between = M.between("0", "2", classes=[3])
    inside = M.heads(), M.heatmap(), M.through("*", "*.up"), M.biases()
    return M.dense(), *inside, between.dense(), between.heads()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("rule", ["chord", "tangent", "hybrid", "secant"])
def test_saving_memory_changes_no_result(rule, in_place, as_if_large):
    model, x = stack(3, in_place), torch.randn(1, 6, 8).double()
    dense, *expected, biases, part, part_heads = all_views(matrix(model, x, rule))
    as_if_large()
    own_dense, *found, own_biases, own_part, own_heads = all_views(M := matrix(model, x, rule))
    assert_close([own_dense, found, own_part, own_heads], [dense, expected, part, part_heads])
    for layer in "012":  # A fused attention's biases have the name of another operation.
        sums = (sum(v for k, v in b.items() if k[0] == layer) for b in (own_biases, biases))
        assert_close(*sums)
    if rule == "tangent" and not in_place:
        assert_close(own_dense, autograd_matrix(model, x)[list(M.classes)])


@pytest.mark.parametrize("rule", ["chord", "tangent", "hybrid", "secant"])
def test_a_large_tape_is_replayed(rule, as_if_large, monkeypatch):
    model, (example, x) = stack(2), torch.randn(2, 1, 6, 8).double()
    expected = matrix(model, x, rule)
    as_if_large()
    fast = km.prepare(model, example, rule)
    found = matrix(fast, x, rule)
    assert is_replayed(found)
    assert_close([found.dense(), found.heads()], [expected.dense(), expected.heads()])
    monkeypatch.setattr(room, "free_memory", lambda _: 1000)
    assert not is_replayed(matrix(fast, x, rule))


def test_a_wide_linear_layer_takes_no_memory_to_freeze(monkeypatch):
    model = nn.Sequential(nn.Tanh(), nn.Linear(1, 1 << 12))
    monkeypatch.setattr(room, "_ASK_EVERY", 1 << 18)
    monkeypatch.setattr(room, "free_memory", lambda _: 12 << 20)  # The layer gives 4 MiB.
    assert km.matrix(model, torch.randn(1, 256, 1), [0]).dense().shape == (1, 257)


def test_a_large_tape_keeps_no_cheap_results(as_if_large):
    def wide_values():
        tape = record(stack(2), torch.randn(1, 6, 8).double(), rule="tangent")
        values = {value for call in tape.calls for value in call.outputs if value.held is not None}
        return sum(value.shape[-1] == 12 for value in values)

    assert wide_values() == 2 * 4
    as_if_large()
    assert wide_values() == 2 * 2  # The gate's input, and what it multiplies.


def test_a_large_products_bias_is_kept_as_its_factors(as_if_large):
    as_if_large()
    x = torch.randn(1, 5).double()
    M = km.matrix(lambda x: x * (x + 1), x, rule="tangent")
    assert [bias.shape for bias in written_out(M.slope.quiver.biases).values()] == [()]
    assert_close(M.bias, -x[0].square())


@pytest.mark.parametrize("rule", RULES)
def test_the_heads_of_long_attention_take_no_push(rule, as_if_large, monkeypatch):
    as_if_large()
    M = matrix(stack(2), torch.randn(1, 6, 8).double(), rule)
    monkeypatch.setattr(MatMul, "push", None)
    assert len(M.heads()) == 2


def test_a_long_texts_heat_map_pushes_through_no_attention(as_if_large, monkeypatch):
    model, x = stack(3), torch.randn(1, 6, 8).double()
    expected = matrix(model, x, "chord").heatmap()
    as_if_large()
    M = matrix(model, x, "chord")
    monkeypatch.setattr(FrozenWeights, "push", None)
    assert_close(M.heatmap(), expected)


def test_a_stack_that_cannot_fit_is_refused_after_two_layers(as_if_large, monkeypatch):
    as_if_large()
    x = torch.randn(1, 64, 8).double()
    monkeypatch.setattr(room, "free_memory", lambda _: 400_000)  # A layer holds about 40 kB.
    matrix(stack(6), x, "chord")
    model = stack(20)
    with pytest.raises(km.TooLarge, match="400 kB of memory is free"):
        matrix(model, x, "chord")
    assert sum(len(layer.runs) for layer in model) == 3


def test_scores_that_cannot_fit_are_never_computed(monkeypatch):
    monkeypatch.setattr(room, "free_memory", lambda _: 1 << 30)
    with pytest.raises(km.TooLarge, match="sdpa"):
        km.matrix(lambda x: (x @ x.mT).softmax(-1) @ x, torch.randn(1, 1 << 20, 2), classes=[0])


def test_a_row_that_cannot_fit_is_refused(monkeypatch):
    M = km.matrix(lambda x: x.expand(100, 50).sum(0), torch.randn(1, 50), classes=[0])
    monkeypatch.setattr("knowmat.contract.budget._HUGE_ROW", 0)
    monkeypatch.setattr(room, "free_memory", lambda _: 10_000)
    with pytest.raises(km.TooLarge, match="10 kB of memory is free"):
        M.dense()


@pytest.mark.parametrize("while_freezing", [False, True])
def test_memory_that_runs_out_is_noticed(while_freezing, monkeypatch):
    free = [1 << 30 if while_freezing else 0]

    def model(x):
        for _ in range(10):
            x = x.tanh()
        free[0] = 0
        return x

    monkeypatch.setattr(room, "_ASK_EVERY", 1 << 18)
    monkeypatch.setattr(room, "free_memory", lambda _: free[0])
    with pytest.raises(km.TooLarge, match="0 B of memory is free"):
        km.matrix(model, torch.randn(1, 1 << 16), classes=[0])
    assert free == [0]


@pytest.mark.parametrize(
    ("rule", "with_ids"), [("chord", True), ("tangent", False), ("secant", True)]
)
def test_a_deleted_matrix_frees_its_tensors_with_no_collection(rule, with_ids, as_if_large):
    as_if_large()
    model, x = stack(3), torch.randn(1, 6, 8).double()
    if with_ids:
        model, x = model.insert(0, nn.Embedding(9, 8).double()), torch.randint(9, (1, 6))
    storages = []

    def note(module, arguments, output):
        storages.append(weakref.ref(output.untyped_storage()))

    for module in model.modules():
        module.register_forward_hook(note)
    options = {"baseline": 1} if rule == "secant" else {"rule": rule}
    gc.disable()
    try:
        M = km.matrix(model, x, classes=[3], **options)
        factors = (e.arrow.factor for e in M.slope.quiver.edges if isinstance(e.arrow, Scale))
        storages += [weakref.ref(factor.untyped_storage()) for factor in factors]
        all_views(M), M.quiver(), M @ torch.ones(M.shape[1])
        assert any(storage() is not None for storage in storages)
        del M
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


def test_a_decision_on_the_input_costs_no_copy_of_the_hidden_layers(monkeypatch):
    layers, shapes, zeros = (
        nn.Sequential(nn.Linear(3, 50), nn.ReLU(), nn.Linear(50, 2)),
        [],
        Context.zeros,
    )
    monkeypatch.setattr(
        Context, "zeros", lambda own, shape: shapes.append(shape) or zeros(own, shape)
    )
    km.matrix(lambda x: layers(x) * (x != 0).any(), torch.randn(1, 3))
    assert set(map(tuple, shapes)) == {(1, 3)}
