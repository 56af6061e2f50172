"""The secant rule, held to the same slopes written with autograd on both inputs at once."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from captum.attr import DeepLift
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import knowmat as km
from tests.support import randomised
from tests.trace.oracles import constant

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# An oracle takes the input and the baseline stacked along axis 0.


def middle(t):
    return (t + t.flip(0)).detach() / 2


def with_slope(value, linear):
    return value.detach() + linear - linear.detach()


def unit(f, z):
    y = f(z.detach())
    return with_slope(y, (y - y.flip(0)) / (z - z.flip(0)).detach() * z)


def product(a, b, f=torch.mul):
    return with_slope(f(a, b), f(a, middle(b)) + f(middle(a), b))


def softmax(z):
    p = z.detach().softmax(-1)
    mean = (p - p.flip(0)) / (p.log() - p.flip(0).log())
    return with_slope(p, mean * (z - (mean * z).sum(-1, True) / mean.sum(-1, True)))


def rms_norm(z, eps=1e-5):
    return product(z, unit(torch.rsqrt, product(z, z).mean(-1, True) + eps))


def layer_norm(z):
    return rms_norm(z - z.mean(-1, True))


def larger(a, b):
    return (a + b) / 2 + unit(torch.abs, a - b) / 2


def attention(z):
    scores = product(z, z.flip(1).mT, torch.matmul) / math.sqrt(z.shape[-1])
    return product(softmax(scores), z.roll(1, -1), torch.matmul)


def fused_attention(z):
    z = z[:, None]
    return F.scaled_dot_product_attention(z, z.flip(2), z.roll(1, -1))[:, 0]


def spelled_norm(z):
    return (z - z.mean(-1, True)) / (z.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


def other(z):
    return z.roll(1, -1) + 0.3


def activation(f):
    return f, lambda z: unit(f, z)


CASES = {
    "relu": activation(torch.relu),
    "gelu": activation(F.gelu),
    "sigmoid": activation(torch.sigmoid),
    "hardswish": activation(F.hardswish),
    "floor": activation(torch.floor),
    "reciprocal": activation(lambda z: 2 / z),
    "a quantiser": activation(
        lambda z: torch.fake_quantize_per_tensor_affine(z, 0.25, 0, -8, 7).double()
    ),
    "relu by where": (lambda z: torch.where(z > 0, z, 0), lambda z: unit(torch.relu, z)),
    "relu by a mask": (lambda z: z * (z > 0), lambda z: unit(torch.relu, z)),
    "relu in place": (lambda z: z.masked_fill_(z < 0, 0), lambda z: unit(torch.relu, z)),
    "a step": (lambda z: (z > 0).double(), lambda z: unit(lambda z: (z > 0).double(), z)),
    "a cast": (lambda z: z + z.long(), lambda z: z + unit(torch.trunc, z)),
    "product": (lambda z: z * other(z), lambda z: product(z, other(z))),
    "quotient": (
        lambda z: z / (2 + other(z).sin()),
        lambda z: product(z, unit(lambda z: 1 / (2 + z.sin()), other(z))),
    ),
    "matrix product": (lambda z: z @ z.mT, lambda z: product(z, z.mT, torch.matmul)),
    "glu": (F.glu, lambda z: product(z[..., :4], unit(torch.sigmoid, z[..., 4:]))),
    "softmax": (lambda z: z.softmax(-1), softmax),
    "log softmax": (lambda z: z.log_softmax(-1), lambda z: unit(torch.log, softmax(z))),
    "logsumexp": (
        lambda z: z.logsumexp(-1),
        lambda z: (z - unit(torch.log, softmax(z)))[..., 0],
    ),
    "layer norm": (lambda z: F.layer_norm(z, (8,)), layer_norm),
    "spelled layer norm": (spelled_norm, layer_norm),
    "instance norm": (F.instance_norm, layer_norm),
    "group norm": (lambda z: F.group_norm(z, 5), layer_norm),
    "rms norm": (lambda z: F.rms_norm(z, (8,), eps=1e-5), rms_norm),
    "length": (lambda z: z.norm(dim=-1), lambda z: unit(torch.sqrt, product(z, z).sum(-1))),
    "attention": (fused_attention, attention),
    "maximum": (lambda z: z.maximum(other(z)), lambda z: larger(z, other(z))),
    "maximum by where": (
        lambda z: torch.where(z > other(z), z, other(z)),
        lambda z: larger(z, other(z)),
    ),
    "max pool": (lambda z: F.max_pool1d(z, 2), lambda z: larger(z[..., ::2], z[..., 1::2])),
    "amax": (lambda z: z[..., :2].amax(-1), lambda z: larger(z[..., 0], z[..., 1])),
    "sorted pairs": (
        lambda z: z[..., :2].sort(-1).values[..., 1],
        lambda z: larger(z[..., 0], z[..., 1]),
    ),
}


def pair(*shape):
    return constant(1, *shape, seed=0), constant(1, *shape, seed=5)


def assert_sums(model, x, b, tolerance=1e-10):
    """Rows sum to the outputs, and the last column is the baseline's. Returns the input block."""
    matrix = km.matrix(model, x, baseline=b)
    rows = matrix.dense()
    assert matrix.rule == "secant" and not matrix.is_germ
    with torch.no_grad():
        torch.testing.assert_close(rows.sum(1), model(x.clone()).flatten(), rtol=0, atol=tolerance)
        torch.testing.assert_close(rows[:, -1], model(b.clone()).flatten(), rtol=0, atol=1e-14)
    return rows[:, :-1]


@pytest.mark.parametrize("name", CASES)
def test_slopes(name):
    function, oracle = CASES[name]
    first, (x, b) = randomised(nn.Linear(8, 8)).double(), pair(5, 8)
    slopes = torch.autograd.functional.jacobian(
        lambda both: oracle(first(both))[0], torch.cat([x, b])
    )
    expected = (slopes.reshape(-1, 2, 40)[:, 0]) * (x - b).flatten()
    torch.testing.assert_close(assert_sums(lambda x: function(first(x)), x, b), expected)


@pytest.mark.parametrize("masking", ["none", "causal", "infinite", "lowest", "large"])
def test_fused_attention_equals_its_spelling(masking, monkeypatch):
    """Heads share keys, the queries go in several blocks, and one of them may see no key."""
    monkeypatch.setattr("knowmat.quiver.scores._WEIGHTS_AT_ONCE", 1)
    monkeypatch.setattr("knowmat.quiver.scores._FEWEST_LINES", 16)
    x, b = pair(4, 20, 3)
    hidden = (constant(20, 20) > 0.5).index_fill(0, torch.tensor(7), True)
    fill = {"infinite": -torch.inf, "lowest": torch.finfo(x.dtype).min, "large": -1e9}.get(masking)
    mask = None if fill is None else torch.zeros(20, 20).double().masked_fill(hidden, fill)

    def model(z):
        options = {"is_causal": masking == "causal", "enable_gqa": True}
        out = F.scaled_dot_product_attention(z, z[:, :2].sin(), z[:, 2:], mask, **options)
        return out[:, :, [0, 7, 18]].sum(1)

    fused = km.matrix(model, x, baseline=b)
    with sdpa_kernel(SDPBackend.MATH):
        spelled = km.matrix(model, x, baseline=b)
    kinds = {arrow.kind for arrow in fused.quiver().arrows}
    assert ("operator" in kinds) == (masking != "large")
    torch.testing.assert_close(fused.dense(), spelled.dense())
    torch.testing.assert_close(fused @ constant(241), spelled.dense() @ constant(241))


def test_fused_attention_keeps_each_querys_position():
    layer, (x, b) = nn.Linear(8, 24).double(), pair(6, 8)

    def model(z):
        return F.scaled_dot_product_attention(*layer(z)[:, None].chunk(3, -1)).tanh().mean(2)

    with sdpa_kernel(SDPBackend.MATH):
        expected = km.matrix(model, x, baseline=b).heatmap()
    torch.testing.assert_close(km.matrix(model, x, baseline=b).heatmap(), expected)


@pytest.mark.parametrize(
    "model",
    [
        lambda z: z.view(3, 4).index_fill(1, z.view(3, 4).argmax(1) - 4, 2.0),
        lambda z: z[0].scatter(0, z.argmax()[None], z[0, 0]),
        lambda z: z[0].scatter(0, z.argmax(), z[0, :2]),
        lambda z: z[0].scatter_add(0, z.view(3, 4).argmax(1), z[0, :5]),
    ],
)
def test_the_forms_that_an_index_may_take(model):
    assert assert_sums(model, *pair(12)).any()


EXPERTS = constant(8, 8, 3, seed=2)


def routed(z):
    weights, chosen = z.topk(2, -1)
    outputs = (z[..., None, None, :] @ EXPERTS[chosen]).tanh()[..., 0, :]
    return (weights.softmax(-1)[..., None] * outputs).sum(-2)


def masked_routing(z, fill):
    top, chosen = z.topk(2, -1)
    return torch.full_like(z, fill).scatter(-1, chosen, top).softmax(-1) * other(z)


def assigned(z):
    z = z.clone()
    z[other(z) < 0] = 2
    return z


def written_into(z):
    z = z.clone()
    z[..., :2] = (z[..., 2:4] > 0).double()
    return z.tanh()


# Each of these acts on the five lines of its input apart.
BY_LINE = {
    "routing": routed,
    "routing by an infinite mask": lambda z: masked_routing(z, -torch.inf),
    "routing by the lowest number": lambda z: masked_routing(z, torch.finfo(z.dtype).min),
    "a line that is masked whole": lambda z: (z + (z[..., :1] > 0).double() * -1e308).softmax(-1),
    "a codebook": lambda z: EXPERTS[z.argmax(-1)],
    "a logarithm that is selected away": lambda z: torch.where(z > 0, z.log(), z),
    "a quotient that is selected away": lambda z: torch.where(z > 0, other(z) / z.relu(), z),
    "a mask that is assigned through": assigned,
    "decisions written into a buffer": written_into,
    "two conditions": lambda z: z * ((z > -0.5) & (other(z) < 0.5)),
    "a quotient near its pole": lambda z: z / other(z),
    "sort": lambda z: z.sort(-1).values,
    "median": lambda z: z.median(-1).values,
    "a product of many": lambda z: z.prod(-1),
    "a running product": lambda z: z.cumprod(-1),
    "atan2": lambda z: z.atan2(other(z)),
    "inverses": lambda z: torch.linalg.inv(z[0].view(5, 2, 2, 2)),
    "the size of a spectrum": lambda z: torch.fft.rfft(z).abs(),
    "unpooling": lambda z: F.max_unpool1d(*F.max_pool1d(z, 2, return_indices=True), 2),
}


@pytest.mark.parametrize("name", BY_LINE)
def test_choices_sum_exactly_and_stay_in_their_line(name):
    x, b = pair(5, 8)
    block = assert_sums(BY_LINE[name], x, b, 1e-9).view(5, -1, 5, 8).abs().sum((1, 3))
    assert block.diagonal().any() and not (block - block.diagonal().diag()).any()


def test_an_operation_with_no_secant_of_its_own_takes_the_mean_tangent_and_one_correction():
    x, b = (t.view(1, 3, 3) + 2 * torch.eye(3) for t in pair(9))
    change = (x - b).flatten()
    ends = [torch.autograd.functional.jacobian(torch.linalg.inv, t).view(9, 9) for t in (x, b)]
    mean = (ends[0] + ends[1]) / 2
    missed = (x.inverse() - b.inverse()).flatten() - mean @ change
    expected = (mean + missed.outer(change) / change.square().sum()) * change
    torch.testing.assert_close(assert_sums(torch.linalg.inv, x, b), expected)


TABLE = torch.tensor([[0.0], [7], [0], [0], [0], [0]], dtype=torch.float64)


def weights(*numbers):
    return torch.tensor(numbers, dtype=torch.float64)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda z: torch.cat([z, (z < 0).double()], 1) @ weights(0, 0, 0, 10, 0, 0), [-10, 0, 0]),
        (lambda z: torch.cat([z > 0, z < 0], 1).long().cumsum(1)[:, 1].double(), [1, 1, 0]),
        (lambda z: (z > 0).double() @ weights(10, 0, -1), [10, 0, -1]),
        (lambda z: (z > 0).roll(1, 1).flip(1)[:, 0].double(), [0, 1, 0]),
        (
            lambda z: TABLE[torch.bucketize(z, weights(0)) + torch.tensor([0, 2, 4])].sum(),
            [7, 0, 0],
        ),
        (lambda z: F.one_hot((z > 0).long(), 2).double()[0, 2, 1], [0, 0, 1]),
        (lambda z: ((z > 0) & (z > 0).roll(1, 1))[:, 1].double(), [0.5, 0.5, 0]),
        (lambda z: weights(0, 4)[(z[:, :2] * weights(1, 0)).argmin(1)], [4, 0, 0]),
        # Half of the first's change of 2, and its mean of 0 for the decision.
        (lambda z: z[:, 0] * (z > 0)[:, 2] + (z > 0)[:, 2], [1, 0, 1]),
        (lambda z: torch.where((z > 0)[:, 2], z[:, 0] + 4, 0), [1, 0, 4]),
        (lambda z: weights(3, 5).index_select(0, (z[0] > 0).long())[1], [0, 2, 0]),
        (lambda z: weights([1, 2], [4, 8]).gather(1, (z[:, 1:] > 0).long().T)[1], [0, 0, 4]),
    ],
)
def test_a_decision_is_followed_wherever_it_goes(model, expected):
    """All three flip, so their places alone cannot tell which one the output reads."""
    x, b = weights([1, 2, 3]), weights([-1, -1, -1])
    torch.testing.assert_close(assert_sums(model, x, b)[0], weights(*expected))


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_baseline_that_masks_a_whole_line_gives_no_huge_entries(fill):
    x, b = constant(1, 6).abs().float(), -constant(1, 6, seed=2).abs().float()
    for masked in (lambda z: z.masked_fill(z < 0, fill), lambda z: z + (z < 0) * fill):
        assert assert_sums(lambda z, f=masked: f(z).softmax(1), x, b, 1e-5).abs().max() < 1


@pytest.mark.parametrize(
    "model",
    [
        lambda z: weights(1, 4, 9, 16, 25, 36)[z.argmax(1)],
        lambda z: weights(1, 4, 9, 16, 25, 36)[z.argmax()[None]],
        lambda z: z.topk(2).values[:, 1],
        lambda z: z.topk(2).indices.double(),
        lambda z: z[:, :5].median(1).values,
    ],
)
def test_entries_that_never_compete_get_nothing(model):
    x, b = weights([1, 0, 2, -100, -150, -7]), weights([0, 3, 2, -200, -100, -9])
    block = assert_sums(model, x, b)
    assert block.any() and not block[:, 3:].any()


ROWS, VECTORS = torch.arange(4), constant(9, 4, seed=6)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float64)


def bag(mode):
    return lambda ids: F.embedding_bag(ids.view(4, 1), VECTORS, mode=mode, padding_idx=2).sum(0)


@pytest.mark.parametrize(
    "model",
    [
        lambda ids: zeros(4, 9).index_put((ROWS, ids[0]), weights(1)) * VECTORS.T,
        lambda ids: zeros(1, 9).scatter_add(1, ids, weights([1, 2, 3, 4])) @ VECTORS,
        lambda ids: zeros(9, 4).index_add(0, ids[0], VECTORS[:4], alpha=2) * VECTORS,
        lambda ids: VECTORS.T.scatter(1, ids.T, 5.0).square(),
        lambda ids: F.cross_entropy(VECTORS.T + VECTORS[ids[0], :1] * VECTORS.T, ids[0]),
        lambda ids: VECTORS[ids * 6364136223846793005 % 9],
        lambda ids: VECTORS[ids].norm(p=1),
        lambda ids: (VECTORS[ids] * (ids != 2)[..., None] / (ids != 2)[..., None]).nan_to_num(),
        bag("sum"),
        bag("mean"),
        bag("max"),
    ],
)
def test_a_sum_over_tokens_gives_each_its_own_term(model):
    """One id moves to where another was, one meets another, and one becomes padding."""
    x, b = torch.tensor([[1, 5, 8, 3]]), torch.tensor([[5, 2, 8, 5]])

    def total(ids):
        return model(ids).sum()

    alone = torch.where(torch.eye(4, dtype=torch.bool), b, x)
    expected = torch.stack([total(x) - total(ids[None]) for ids in alone])
    torch.testing.assert_close(assert_sums(total, x, b)[0], expected)


def test_crossed_ids_share_equally_however_they_are_numbered():
    table = nn.Embedding(3000, 1).double()
    x, b = torch.tensor([[1, 999]]), torch.tensor([[2, 0]])
    block = assert_sums(lambda ids: table(ids[:, 0] * 1000 + ids[:, 1]), x, b)
    torch.testing.assert_close(block[:, 0], block[:, 1])


def test_a_line_of_nan_that_the_model_replaces():
    x, b = constant(1, 6).abs(), -constant(1, 6, seed=2).abs()
    assert_sums(lambda z: z.masked_fill(z < 0, -torch.inf).softmax(1).nan_to_num(), x, b, 1e-9)
    assert_sums(lambda z: torch.where((y := z / z.sum()).isnan(), 0, y), x, 0 * b)


def test_a_correction_keeps_to_an_axis_that_is_not_the_first():
    x, b = pair(3, 4)
    block = assert_sums(lambda z: z[0].renorm(2, 1, 0.5), x, b).view(3, 4, 3, 4).abs().sum((0, 2))
    assert block.diagonal().all() and not (block - block.diagonal().diag()).any()


def test_a_maximum_goes_to_its_two_winners():
    x, b = torch.tensor([[[4.0, 1, 0, -9]], [[0.0, 2, 1, -1]]], dtype=torch.float64)
    # The first leads by 3 at x and trails by 2 at b, so it has the maximum for 3/5 of the way.
    expected = torch.tensor([[0.6 * 4, 0.4 * -1, 0, 0]], dtype=torch.float64)
    torch.testing.assert_close(assert_sums(lambda z: z.amax(1), x, b), expected)


@pytest.mark.parametrize(
    "norm",
    [lambda z: F.layer_norm(z, (8,)), lambda z: F.rms_norm(z, (8,)), spelled_norm, F.normalize],
)
def test_norms_of_a_zero_baseline_do_not_blow_up(norm):
    """From zero, the secant of a deep stack tends to its chord, with the scale at x frozen."""
    weights = constant(12, 8, 8, seed=2)

    def model(z):
        for weight in weights:
            z = z + norm(z) @ weight
        return z

    x = 10 * constant(1, 8)
    chord = km.matrix(model, x).dense()[:, :-1]
    assert (assert_sums(model, x, 0 * x, 1e-9) - chord).norm() < 0.1 * chord.norm()


class Experts(nn.Module):
    """Each row goes to its best expert alone."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 3)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(3))

    def forward(self, z):
        weights, chosen = self.router(z).softmax(-1).max(-1, keepdim=True)
        out = torch.zeros_like(z)
        for number, expert in enumerate(self.experts):
            if (rows := chosen[..., 0] == number).any():
                out[rows] = weights[rows] * expert(z[rows])
        return out


@pytest.mark.parametrize("has_other_sizes", [True, False])
def test_a_module_that_routes_by_masks_is_one_operation_on_each_row(has_other_sizes):
    experts, (x, b) = Experts().double(), pair(9, 8)
    model = nn.Sequential(nn.Identity(), experts, nn.Identity())
    b = 3 * b if has_other_sizes else x.roll(2, 1)
    chosen = [experts.router(z).argmax(-1).flatten() for z in (x, b)]
    assert not chosen[0].equal(chosen[1])
    assert chosen[0].sort().values.equal(chosen[1].sort().values) != has_other_sizes
    blocks = []
    for at_x, at_b in zip(x[0], b[0], strict=True):
        change = at_x - at_b
        mean = (
            sum(
                torch.autograd.functional.jacobian(experts, z[None]).view(8, 8)
                for z in (at_x, at_b)
            )
            / 2
        )
        missed = (experts(at_x[None]) - experts(at_b[None]))[0].detach() - mean @ change
        blocks.append((mean + missed.outer(change) / change.square().sum()) * change)
    torch.testing.assert_close(assert_sums(model, x, b), torch.block_diag(*blocks))
    matrix = km.matrix(model, x, baseline=b)
    assert matrix.layers == ("0", "1", "2")
    torch.testing.assert_close(
        matrix.through("1")["1"].flatten(1).sum(1), matrix.logits - matrix.bias
    )
    with pytest.raises(km.InvalidInput, match="needs a module of its own"):
        km.matrix(experts, x, baseline=b)


@pytest.mark.parametrize("cell", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_recurrent_cells(cell, dtype):
    layer = randomised(cell(4, 6, 2, batch_first=True, bidirectional=True)).to(dtype)
    x, b = (t.to(dtype) for t in pair(7, 4))
    assert_sums(lambda x: layer(x)[0], x, b, 200 * torch.finfo(dtype).eps)


def test_on_a_relu_network_it_is_captums_deeplift():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, 2), nn.ReLU()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 6), nn.ReLU(), nn.Linear(6, 3))
    model, (x, b) = randomised(model, (3, 8, 8)).double().eval(), pair(3, 8, 8)
    with pytest.warns(UserWarning):
        expected = [DeepLift(model).attribute(x.clone(), b, target=c).flatten() for c in range(3)]
    torch.testing.assert_close(assert_sums(model, x, b), torch.stack(expected).detach())


def test_two_factors_get_their_shapley_values():
    x, b = pair(6)
    weights = constant(6, 6, seed=3)

    def model(z):
        return (z @ weights * z).sum(1)

    expected = torch.zeros(6, dtype=torch.float64)
    orders = list(itertools.permutations(range(6)))
    for order in orders:
        joined = torch.tensor(order).argsort() < torch.arange(7)[:, None]
        expected[list(order)] += model(torch.where(joined, x, b)).diff() / len(orders)
    torch.testing.assert_close(assert_sums(model, x, b)[0], expected)


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-5, 1e-3])
def test_a_baseline_too_close_to_divide_gives_the_derivative(gap):
    layers = nn.Linear(6, 32), nn.LayerNorm(32), nn.Sigmoid(), nn.Linear(32, 32), nn.GELU()
    model = randomised(nn.Sequential(*layers, nn.Linear(32, 4), nn.Softmax(1)))
    x = 3 + constant(1, 6).float()
    b = x * (1 + gap * constant(1, 6, seed=4).float())
    found = km.matrix(model, x, baseline=b).effective()[:, :-1]
    expected = torch.autograd.functional.jacobian(model, (x + b) / 2).view(4, 6)
    assert (found - expected).abs().max() < 2e-3 * expected.abs().max()


def test_rounding_at_a_large_offset_is_not_taken_for_a_fault():
    weight, x = constant(8, 3).float(), 1000 + constant(1, 8).float()
    offset = x @ weight
    assert_sums(lambda z: z @ weight - offset + 1, x, x + 0.01, 2e-3)


def test_a_wrong_rule_of_a_users_fails_the_self_check_and_a_right_one_is_followed():
    @torch.library.custom_op("secant_tests::gate", mutates_args=())
    def gate(z: torch.Tensor) -> torch.Tensor:
        return z * z.sigmoid()

    x, b = pair(6)
    expected = (gate(x) - gate(b))[0].diag()
    km.register_rule(gate)(lambda freeze, z: z * freeze(z.sigmoid()))
    torch.testing.assert_close(assert_sums(gate, x, b), expected)
    km.register_rule(gate)(lambda freeze, z: z * freeze(gate(z) / z))
    assert_sums(gate, x, b)
    km.register_rule(gate)(lambda freeze, z: z * freeze(z.sigmoid()) * 1.001)
    with pytest.raises(km.Inexact):
        km.matrix(gate, x, baseline=b).dense()


FIRST, SECOND = (randomised(nn.Linear(4, 4)).double() for _ in range(2))
SECOND.weight.data += 1


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (lambda z: z.tanh() if z.sum() > 0 else z.relu(), "runs `tanh`.*baseline `relu`"),
        (lambda z: z.tanh() if z.sum() > 0 else z, "runs `tanh`.*nothing more"),
        (lambda z: (FIRST if z.sum() > 0 else SECOND)(z), "`addmm`.*other weights"),
        (lambda z: z * (2 if z.sum() > 0 else 3), "`mul`.*other shapes or arguments"),
        (lambda z: z[z > -1.5].sum(), "`index`.*other shapes or arguments"),
        (lambda z: z[:, int(z.argmax())].exp(), "`exp`.*other shapes or arguments"),
        (lambda z: [z.exp(), z.sin()][int(z.sum() > 0)], "runs `sin`.*baseline `exp`"),
        (lambda z: torch.ones(1).double() * int(z.sum() > 0), "returns another tensor"),
    ],
)
def test_another_branch_is_refused_by_name(model, named):
    x = torch.tensor([[1.0, 2, 3, 4]], dtype=torch.float64)
    with pytest.raises(km.InvalidInput, match=f"another branch.*{named}"):
        km.matrix(model, x, baseline=-x)
    assert_sums(model, x, 1.1 * x)


def test_a_subnormal_change_beside_a_real_one_overflows_nothing():
    def model(x):
        return torch.atan2(x[:, :2], x[:, 2:]).sum(1, keepdim=True)

    x, baseline = torch.tensor([[1.0, 1e-40, 2.0, 1.0]]), torch.tensor([[-1.0, 0.0, 0.5, 1.0]])
    M = km.matrix(model, x, baseline=baseline)
    change = float(model(x) - model(baseline))
    assert float(M.dense()[0, :-1].sum()) == pytest.approx(change, abs=1e-6)
