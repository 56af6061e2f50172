"""Each rule against an oracle that freezes the same thing with `detach`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import knowmat as km
from tests.support import autograd_matrix, randomised, relative
from tests.trace.oracles import chord, half_each, other, paper_chord, softmax_chord

TOKENS, WIDTH = 5, 8
GAIN, SHIFT = torch.linspace(0.5, 2, WIDTH).double(), torch.linspace(-1, 1, WIDTH).double()


def standardised(z, axes, centre=True, eps=1e-5):
    z = z - z.mean(axes, keepdim=True) if centre else z
    return z / (z.square().mean(axes, keepdim=True) + eps).sqrt().detach()


def check(function, oracle, dtype=torch.float64, tolerance=1e-11, rule="chord"):
    """Compare the two after a linear layer, whose bias must travel through the frozen form."""
    first = randomised(nn.Linear(WIDTH, WIDTH)).to(dtype)
    x = torch.randn(1, TOKENS, WIDTH, dtype=dtype)

    def model(x):
        return function(first(x)) * 1.5

    M = km.matrix(model, x, rule=rule)
    frozen = autograd_matrix(lambda x: oracle(first(x)) * 1.5, x)
    germ = autograd_matrix(model, x)
    assert relative(M.dense(), frozen) < tolerance
    assert M.is_germ == (relative(frozen, germ) < tolerance)
    tangent = km.matrix(model, x, rule="tangent")
    assert relative(tangent.dense(), germ) < tolerance
    assert tangent.is_germ
    return M


ACTIVATIONS = [
    nn.ELU(), nn.CELU(0.5), nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(),
    nn.Sigmoid(), nn.Tanh(), nn.Softplus(2), nn.LogSigmoid(), nn.Hardtanh(-0.5, 1),
    nn.Hardsigmoid(), nn.Hardswish(), nn.Hardshrink(), nn.Softshrink(), nn.Threshold(0.2, -1),
    nn.ReLU6(), nn.SiLU(inplace=True), nn.ELU(inplace=True), torch.erf, torch.exp, torch.sin,
    torch.square, torch.round, torch.special.i0, lambda z: z.clamp(-0.3, 0.4), lambda z: 2**z,
    lambda z: torch.maximum(z, GAIN), lambda z: torch.min(SHIFT, z), nn.Softsign(), nn.Tanhshrink(),
]  # fmt: skip


@pytest.mark.parametrize("f", ACTIVATIONS, ids=lambda f: getattr(f, "__name__", str(f)))
def test_activations_have_chord_slopes(f):
    check(lambda z: f(z.clone()), chord(lambda z: f(z.clone())))
    check(lambda z: f(z.clone()), paper_chord(lambda z: f(z.clone())), rule="paper")


def test_the_papers_softmax_is_an_activation_and_its_normaliser_a_constant():
    check(lambda z: z.softmax(-1), paper_chord(lambda z: z.softmax(-1)), rule="paper")
    check(lambda z: z.log_softmax(1), lambda z: z - z.logsumexp(1, True).detach(), rule="paper")


def spelled_softmax(s):
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def spelled_layer_norm(z, divide):
    centred = z - z.mean(-1, keepdim=True)
    return divide(centred, z.var(-1, keepdim=True, correction=0) + 1e-5) * GAIN + SHIFT


def layer_norm(z):
    return standardised(z, -1) * GAIN + SHIFT


def rms_norm(z):
    return standardised(z, -1, centre=False) * GAIN


def gelu_tanh(z):
    return 0.5 * z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z.pow(3))))


def swiglu(z):
    return F.silu(z).detach() * other(z)


def attention(z):
    return (z @ other(z).mT).softmax(-1).detach() @ z.relu()


RULES = {
    "layer norm": (lambda z: F.layer_norm(z, (WIDTH,), GAIN, SHIFT), layer_norm),
    "layer norm, divided": (lambda z: spelled_layer_norm(z, lambda c, v: c / v.sqrt()), layer_norm),
    "layer norm, rsqrt": (lambda z: spelled_layer_norm(z, lambda c, v: v.rsqrt() * c), layer_norm),
    "layer norm, power": (lambda z: spelled_layer_norm(z, lambda c, v: c * v**-0.5), layer_norm),
    "layer norm, two axes": (
        lambda z: F.layer_norm(z, (TOKENS, WIDTH)),
        lambda z: standardised(z, (1, 2)),
    ),
    "RMS norm": (lambda z: F.rms_norm(z, (WIDTH,), GAIN, 1e-5), rms_norm),
    "RMS norm, spelled": (
        lambda z: GAIN * (z * torch.rsqrt(z.pow(2).mean(-1, keepdim=True) + 1e-5)),
        rms_norm,
    ),
    "group norm": (
        lambda z: F.group_norm(z.mT, 2, GAIN, SHIFT),
        lambda z: (
            (standardised(z.mT.reshape(1, 2, -1), -1).view(1, WIDTH, -1).mT * GAIN + SHIFT).mT
        ),
    ),
    "instance norm": (
        lambda z: F.instance_norm(z.mT, weight=GAIN, bias=SHIFT),
        lambda z: (standardised(z, 1) * GAIN + SHIFT).mT,
    ),
    "unit length": (
        lambda z: F.normalize(z, dim=-1),
        lambda z: z / z.norm(dim=-1, keepdim=True).detach(),
    ),
    "GELU, spelled": (lambda z: 0.5 * z * (1 + torch.erf(z / math.sqrt(2))), chord(F.gelu)),
    "GELU, spelled with tanh": (gelu_tanh, chord(nn.GELU("tanh"))),
    "SiLU, spelled": (lambda z: z * z.sigmoid(), chord(F.silu)),
    "SiLU of a gate, spelled": (
        lambda z: (lambda g: g * g.sigmoid())(z.sigmoid()),
        lambda z: chord(F.silu)(chord(torch.sigmoid)(z)),
    ),
    "Mish, spelled": (lambda z: z * F.softplus(z).tanh(), chord(F.mish)),
    "SwiGLU": (lambda z: F.silu(z) * other(z), swiglu),
    "SwiGLU, spelled": (lambda z: other(z) * (z * z.sigmoid()), swiglu),
    "GEGLU, spelled": (
        lambda z: gelu_tanh(z) * other(z),
        lambda z: gelu_tanh(z).detach() * other(z),
    ),
    "GLU": (F.glu, lambda z: z[..., :4] * z[..., 4:].sigmoid().detach()),
    "squeeze-excite": (
        lambda z: z.relu() * z.mean(1).sigmoid().view(1, 1, -1).expand_as(z),
        lambda z: z.relu() * z.mean(1).sigmoid().detach(),
    ),
    "squeeze-excite, spelled hard sigmoid": (
        lambda z: z.relu() * (F.relu6(z.mean(1) + 3) / 6),
        lambda z: z.relu() * F.hardsigmoid(z.mean(1)).detach(),
    ),
    "rank survives constant arithmetic": (
        lambda z: (1 - 2 * z.sigmoid()) * other(z).tanh(),
        lambda z: (1 - 2 * z.sigmoid()).detach() * chord(torch.tanh)(other(z)),
    ),
    "rank ends at a weight layer": (
        lambda z: (z.sigmoid() @ torch.diag(GAIN)) * other(z),
        lambda z: half_each(chord(torch.sigmoid)(z) * GAIN, other(z)),
    ),
    "equals share": (lambda z: z * other(z), lambda z: half_each(z, other(z))),
    "equal activations share": (
        lambda z: z.tanh() * z.sin(),
        lambda z: half_each(chord(torch.tanh)(z), chord(torch.sin)(z)),
    ),
    "equal matrices share": (lambda z: z @ z.mT, lambda z: half_each(z, z.mT, torch.matmul)),
    "division": (lambda z: z / (other(z).abs() + 1), lambda z: z / (other(z).abs() + 1).detach()),
    "addcmul and lerp": (
        lambda z: torch.addcmul(z, z.sigmoid(), other(z), value=2).lerp(z, other(z).sigmoid()),
        lambda z: (z + 2 * z.sigmoid().detach() * other(z)).lerp(z, other(z).sigmoid().detach()),
    ),
    "attention": (lambda z: (z @ other(z).mT).softmax(-1) @ z.relu(), attention),
    "attention, spelled softmax": (
        lambda z: spelled_softmax(z @ other(z).mT) @ z.relu(),
        attention,
    ),
    "attention by einsum": (
        lambda z: torch.einsum("bjd,bij->bid", z.relu(), (z @ other(z).mT).softmax(-1)),
        attention,
    ),
    "attention over constants": (
        lambda z: z + (z @ z.mT).softmax(-1) @ GAIN.to(z).repeat(1, TOKENS, 1).cumsum(1),
        lambda z: z + (z @ z.mT).softmax(-1).detach() @ GAIN.repeat(1, TOKENS, 1).cumsum(1),
    ),
    "rank survives a shuffle": (
        lambda z: F.pad(z.sigmoid(), (1, -1), "reflect") * other(z),
        lambda z: F.pad(z.sigmoid(), (1, -1), "reflect").detach() * other(z),
    ),
    "a maximum is no activation": (
        lambda z: z.max(-1, True).values * other(z),
        lambda z: half_each(z.amax(-1, True), other(z)),
    ),
    "squared error": (
        lambda z: F.mse_loss(z, other(z)),
        lambda z: half_each(*[z - other(z)] * 2).mean(),
    ),
    "softmax as an activation": (lambda z: z.softmax(-1), lambda z: softmax_chord(z, -1)),
    "log-softmax": (lambda z: z.log_softmax(1), lambda z: softmax_chord(z, 1, log=True)),
    "norm and deviation": (lambda z: z.norm(dim=-1) + z.std(-1),) * 2,
    "variance": (
        lambda z: z.var(-1, correction=0),
        lambda z: half_each(*[z - z.mean(-1, keepdim=True)] * 2).mean(-1),
    ),
    "log-sum-exp": (lambda z: z.logsumexp(-1),) * 2,
}


@pytest.mark.parametrize("name", RULES)
def test_rule(name):
    check(*RULES[name])


@pytest.mark.parametrize("name", [n for n in RULES if "norm" in n or "attention" in n])
@pytest.mark.parametrize("rule", ["chord", "tangent"])
def test_live_equals_dense(name, rule, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", GAIN.float())
    monkeypatch.setitem(globals(), "SHIFT", SHIFT.float())
    x = torch.randn(1, TOKENS, WIDTH)
    live, dense = (km.matrix(RULES[name][0], x, rule=rule, backend=b) for b in ("live", "dense"))
    assert relative(live.dense(), dense.dense()) < 1e-5


def heads(z, count):
    return z.unflatten(-1, (count, -1)).transpose(1, 2)


def rotated(z):
    pairs = torch.view_as_complex(z.unflatten(-1, (-1, 2)).contiguous())
    turn = torch.polar(torch.ones(TOKENS, 1), torch.arange(TOKENS * 1.0)[:, None])
    return torch.view_as_real(pairs * turn).flatten(-2)


CAUSAL = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
WINDOW = CAUSAL.triu(-1)


@pytest.mark.parametrize(
    ("options", "allowed", "groups", "turn"),
    [
        ({}, None, 1, None),
        ({"is_causal": True, "scale": 0.3}, CAUSAL, 1, None),
        ({"attn_mask": WINDOW}, WINDOW, 1, None),
        ({"attn_mask": WINDOW.double().log()}, WINDOW, 1, None),
        ({"enable_gqa": True}, None, 2, None),
        ({}, None, 1, rotated),
    ],
    ids=["plain", "causal", "window", "additive mask", "grouped query", "rotary"],
)
def test_scaled_dot_product_attention(options, allowed, groups, turn):
    def parts(z):
        q, k, v = heads(z, 4), heads(other(z), 4)[:, ::groups], heads(z.flip(-1), 4)[:, ::groups]
        return (turn(q), turn(k), v) if turn else (q, k, v)

    def spelled(z, hold):
        q, k, v = parts(z)
        scores = q @ k.repeat_interleave(groups, 1).mT * options.get("scale", 2**-0.5)
        scores = scores if allowed is None else scores.masked_fill(~allowed, -torch.inf)
        return hold(scores.softmax(-1)) @ v.repeat_interleave(groups, 1)

    x = torch.randn(1, TOKENS, WIDTH, dtype=torch.float64)
    frozen = autograd_matrix(lambda z: spelled(z, torch.detach), x)
    germ = autograd_matrix(lambda z: spelled(z, torch.clone), x)
    for model in (
        lambda z: F.scaled_dot_product_attention(*parts(z), **options),
        lambda z: spelled(z, torch.clone),
    ):
        M = km.matrix(model, x)
        assert relative(M.dense(), frozen) < 1e-11
        assert M.grouped("token")[-1, -3] != 0, "another token reaches the last one"
        assert not M.is_germ
        if turn is None:
            assert relative(km.matrix(model, x, rule="tangent").dense(), germ) < 1e-11


def frozen_multi_head(layer, z, padding):
    q, k, v = (
        heads(t, 2) for t in F.linear(z, layer.in_proj_weight, layer.in_proj_bias).chunk(3, -1)
    )
    weights = (q @ k.mT / 2).masked_fill(padding[:, None, None], -torch.inf).softmax(-1).detach()
    return layer.out_proj((weights @ v).transpose(1, 2).flatten(2))


PADDING = torch.tensor([[False, False, False, True, False]])


def test_multi_head_attention():
    layer = randomised(nn.MultiheadAttention(WIDTH, 2, batch_first=True)).double()
    weights = layer.in_proj_weight, layer.in_proj_bias, layer.out_proj.weight, layer.out_proj.bias
    M = check(
        lambda z: layer(z, z, z, key_padding_mask=PADDING)[0],
        lambda z: frozen_multi_head(layer, z, PADDING),
    )
    x = M.input
    fused = km.matrix(
        lambda z: torch._native_multi_head_attention(
            z, z, z, WIDTH, 2, *weights, PADDING, mask_type=1
        ),
        x,
    )
    expected = autograd_matrix(lambda z: frozen_multi_head(layer, z, PADDING), x)
    assert relative(fused.dense(), expected) < 1e-11


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("scripted", [False, True], ids=["python", "fused"])
def test_encoder_layer(norm_first, scripted):
    options = {"activation": "gelu", "batch_first": True, "norm_first": norm_first}
    layer = randomised(nn.TransformerEncoderLayer(WIDTH, 2, 12, **options)).double()

    def frozen(z):
        blocks = (
            lambda h: frozen_multi_head(layer.self_attn, h, PADDING),
            lambda h: layer.linear2(chord(F.gelu)(layer.linear1(h))),
        )
        for block, norm in zip(blocks, (layer.norm1, layer.norm2), strict=True):
            if norm_first:
                z = z + block(standardised(z, -1) * norm.weight + norm.bias)
            else:
                z = standardised(z + block(z), -1) * norm.weight + norm.bias
        return z

    x = torch.randn(1, TOKENS, WIDTH, dtype=torch.float64)
    # TorchScript reaches the fused kernel, which the Python module avoids while it is watched.
    run = torch.jit.script(layer) if scripted else layer
    M = km.matrix(lambda z: run(z, src_key_padding_mask=PADDING), x)
    assert relative(M.dense(), autograd_matrix(frozen, x)) < 1e-11


def frozen_recurrence(layer, z):
    for depth in range(layer.num_layers):
        directions = []
        for suffix in ("", "_reverse"):
            names = ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
            w_in, b_in, w_h, b_h = (getattr(layer, f"{n}_l{depth}{suffix}", None) for n in names)
            h = c = z.new_zeros(1, layer.hidden_size)
            steps = []
            for step in (z.flip(1) if suffix else z).unbind(1):
                given, hidden = F.linear(step, w_in, b_in), F.linear(h, w_h, b_h)
                gates = (given + hidden).sigmoid().detach()
                if layer.mode == "LSTM":
                    write, forget, _, read = gates.chunk(4, 1)
                    c = forget * c + write * chord(torch.tanh)((given + hidden).chunk(4, 1)[2])
                    h = read * chord(torch.tanh)(c)
                elif layer.mode == "GRU":
                    reset, keep, _ = gates.chunk(3, 1)
                    if not steps:  # The first state is a constant, so this gate is the value path.
                        reset = chord(torch.sigmoid)(given + hidden).chunk(3, 1)[0]
                    new = chord(torch.tanh)(given.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2])
                    h = (1 - keep) * new + keep * h
                else:
                    h = chord(torch.tanh)(given + hidden)
                steps.append(h)
            directions.append(torch.stack(steps[::-1] if suffix else steps, 1))
        z = torch.cat(directions, -1)
    return z


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    ("dtype", "bias", "tolerance"),
    [(torch.float64, True, 1e-11), (torch.float32, True, 1e-5), (torch.float32, False, 1e-5)],
)
def test_recurrent_layers(kind, dtype, bias, tolerance):
    """In float32 an LSTM runs as one fused operation."""
    layer = randomised(kind(WIDTH, 3, 2, bias=bias, batch_first=True, bidirectional=True)).to(dtype)
    check(lambda z: layer(z)[0], lambda z: frozen_recurrence(layer, z), dtype, tolerance)


def test_sigmoid_at_exactly_zero():
    M = km.matrix(torch.sigmoid, torch.tensor([0.0, 2.0], dtype=torch.float64), rule="paper")
    second = 1 / (1 + math.exp(-2))
    assert relative(M.effective(), [[0.25, 0, 0.5], [0, second / 2, 0]]) < 1e-7
    assert relative(M.dense().sum(1), M.logits) < 1e-15


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_steep_chord_warns_and_names_its_layer(dtype):
    model = nn.Sequential(nn.Identity(), nn.Sigmoid())
    x = torch.tensor([1e-9, 1.0], dtype=dtype)
    with pytest.warns(RuntimeWarning, match=r"'1' \(Sigmoid\).*5.0e\+08.*another rule"):
        km.matrix(model, x, rule="paper")
    assert km.matrix(model, x, rule="tangent").effective()[0, 0] == 0.25


def test_an_infinite_slope_is_an_error_only_on_the_way_to_the_output():
    x = torch.tensor([0.0, 4.0])
    with pytest.raises(km.UnsupportedOperation, match=r"sqrt.*infinite slope"):
        km.matrix(torch.sqrt, x)
    assert km.matrix(lambda z: z / (z.sqrt() + 2), x).effective()[0, 0] == 0.5


def test_units_that_are_selected_away_may_be_nan():
    M = km.matrix(lambda z: torch.where(z > 0, z.log(), z), torch.tensor([-2.0, math.e]))
    assert relative(M.dense(), [[-2, 0, 0], [0, 1, 0]]) < 1e-6  # The tangent: e · (1/e).


@pytest.mark.parametrize("last", [nn.Softmax(-1), nn.LogSoftmax(-1)])
def test_a_final_softmax_warns(last):
    with pytest.warns(UserWarning, match="logits are the natural output"):
        M = km.matrix(nn.Sequential(nn.Linear(4, 3), last), torch.randn(1, 4))
    assert relative(M.dense().sum(1), M.logits) < 1e-5


def test_is_germ_depends_on_the_input():
    assert km.matrix(F.relu6, torch.tensor([-1.0, 3.0])).is_germ
    assert not km.matrix(torch.tanh, torch.tensor([0.2], dtype=torch.bfloat16)).is_germ
    saturated = km.matrix(nn.ReLU6(), torch.tensor([-1.0, 7.0]))
    assert not saturated.is_germ
    assert "ReLU6" in repr(saturated)


def test_queries_and_keys_are_pruned():
    def model(z):
        return (torch.cumprod(z, 1) @ torch.linalg.qr(z.mT).Q).softmax(-1) @ z

    quiver = km.matrix(model, torch.randn(1, 4, 4)).slope.quiver
    assert quiver.cost < 4**3 + 6 * 4**2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("backend", ["dense", "live"])
def test_half_precision_is_contracted_in_float32(dtype, backend):
    model = randomised(nn.Sequential(nn.Linear(30, 40), nn.ReLU(), nn.Linear(40, 5))).to(dtype)
    x = torch.randn(1, 30).to(dtype)
    M = km.matrix(model, x, backend=backend)
    first, last = model[0].weight.double(), model[2].weight.double()
    expected = (last * (model[0](x) > 0)) @ first * x.double()
    assert M.dense().dtype == torch.float32
    assert relative(M.dense()[:, :-1], expected.detach()) < 1e-6
    assert 1e-6 < M.residual < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_transformer(dtype):
    layer = randomised(nn.TransformerEncoderLayer(WIDTH, 2, 12, 0, "gelu", batch_first=True))
    x = torch.randn(1, TOKENS, WIDTH)
    expected = km.matrix(layer, x).dense()
    with torch.autocast("cpu", dtype):
        assert relative(km.matrix(layer, x).dense(), expected) < 8 * torch.finfo(dtype).eps
    narrow = km.matrix(layer.to(dtype), x.to(dtype)).dense()
    assert relative(narrow, expected) < 8 * torch.finfo(dtype).eps
