"""Branches, computed indices, shapes and changed weights give the right result or an error."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import knowmat as km
from knowmat.trace.custom import custom_rules
from tests.support import autograd_matrix, is_replayed, randomised

WEIGHT = torch.randn(6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
GRU = randomised(nn.GRU(1, 2, batch_first=True)).double()


def far(x):
    """True at few inputs, and not at the one that `prepare` makes up. So no comparison helps."""
    return x[0, 0] > 50


def caught(x):
    try:
        return x[:, torch.tensor([1, 2]) + 9 * far(x)]
    except IndexError:
        return x[:, :2] * 3


def packed(x):
    lengths = (2 + far(x)).view(1)
    sequence = pack_padded_sequence(x[..., None], lengths, batch_first=True)
    return pad_packed_sequence(GRU(sequence)[0], batch_first=True, total_length=6)[0]


def looped(x):
    while x.abs().max() > 20:
        x = x / 2
    return x @ WEIGHT


def stamped(x):
    out = x.clone()
    out[:, 1] = far(x) * 4.0
    return out @ WEIGHT


def written_by_list(x):
    out = x.clone()
    out[:, [far(x).long()]] = 0
    return out


def grouped(x):
    weights = torch.arange(128.0).view(2, 8, 8) / 100
    ends = torch.stack([1 + far(x), far(x) * 0 + 6]).int()
    return F.grouped_mm(x.float().T.repeat(1, 8), weights, offs=ends).sum(1).double()


DECIDING = {
    "if": lambda x: x @ WEIGHT if far(x) else x.relu(),
    "while": looped,
    "int": lambda x: x * (1 + int(far(x))),
    "index": lambda x: x * [2, 3][far(x)],
    "item": lambda x: x * (1 + far(x).long().item()),
    "tolist": lambda x: x * (1 + far(x).tolist()),
    "numpy": lambda x: x * (1 + float(far(x).numpy())),
    "text": lambda x: x * len(str(far(x))),
    "format": lambda x: x * len(f"{far(x)}"),
    "tensor of tensors": lambda x: x * (1 + torch.tensor([far(x)])),
    "equal": lambda x: x * (1 + torch.equal(far(x), torch.tensor(True))),
    "slice": lambda x: x[:, : 2 + far(x)].sum(1),
    "length of a selection": lambda x: x * (1 + len((x > 50).nonzero())),
    "mask": lambda x: x[x < 50].sum()[None],
    "unique": lambda x: x * len((x > 50).unique()),
    "repeats": lambda x: x.repeat_interleave(1 + (x[0] > 50).long(), 1).sum(1),
    "split": lambda x: x.tensor_split((2 + far(x)).view(1), 1)[0].sum(1),
    "one-hot": lambda x: x * F.one_hot(far(x).long().view(1)).shape[1],
    "packed sequence": packed,
    "an error that is caught": caught,
    "computed index": lambda x: x @ WEIGHT[far(x).long().view(1)].T,
    "index in a list": lambda x: x[:, [far(x).long(), 3]],
    "write by a list": written_by_list,
    "typed tensor": lambda x: x[:, torch.LongTensor([far(x).long()])],
    "sparse indices": lambda x: (
        x * torch.sparse_coo_tensor([[far(x).long()]], [2.0], (6,)).to_dense()
    ),
    "groups of rows": grouped,
    "computed factor": lambda x: x * (far(x).double() + 1).exp(),
    "written decision": stamped,
    "scripted": torch.jit.script(nn.Sequential(nn.Linear(6, 6), nn.ReLU()).double()),
}


@pytest.mark.parametrize("rule", ["chord", "tangent"])
@pytest.mark.parametrize("name", DECIDING)
def test_a_rare_decision_is_noticed(name, rule):
    model, (example, near, *others) = DECIDING[name], torch.randn(4, 6).double().split(1)
    with warnings.catch_warnings(action="ignore"):
        fast = km.prepare(model, example, rule)
        rare = [x + 100 * torch.eye(6)[:1] for x in others]
        for x in (rare[0], near, rare[1]):
            found = km.matrix(fast, x, rule=rule)
            assert_close(found.logits, model(x).flatten())
            assert_close(found.dense(), km.matrix(model, x, rule=rule).dense())
    assert is_replayed(found)


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.temperature = nn.Linear(6, 3), nn.Linear(6, 3), 1.0
        self.register_buffer("shift", torch.ones(6))
        self.plain, self.array = torch.ones(6), torch.ones(6).numpy()
        self.drop, self.rare_gain, self.rare_shift, self.calls = nn.Dropout(), torch.ones(3), 0, 0

    def forward(self, x):
        h = self.drop(x * self.plain * torch.from_numpy(self.array) + self.shift).relu()
        self.calls += 1
        if far(x):
            return self.rare(h) * self.rare_gain + self.rare_shift
        return self.usual(h) / self.temperature


CHANGES = {
    "in place": lambda m: m.usual.weight.data.mul_(2),
    "through NumPy": lambda m: m.usual.bias.detach().numpy().fill(3),
    "rebound": lambda m: setattr(m.usual.weight, "data", m.usual.weight.data * 2),
    "replaced": lambda m: setattr(m, "usual", nn.Linear(6, 3).double()),
    "the other branch": lambda m: m.rare.weight.data.mul_(2),
    "a tensor there": lambda m: m.rare_gain.add_(1),
    "a setting there": lambda m: setattr(m, "rare_shift", 1),
    "a hook there": lambda m: m.rare.register_forward_hook(lambda _, __, out: out * 2),
    "buffer": lambda m: m.shift.add_(1),
    "attribute": lambda m: m.plain.add_(1),
    "array": lambda m: m.array.fill(2),
    "setting": lambda m: setattr(m, "temperature", 2.0),
    "hook": lambda m: m.register_forward_hook(lambda _, __, out: out * 2),
    "training": lambda m: m.train(),
}


@pytest.mark.parametrize("behind_a_lambda", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_gives_its_old_results_or_an_error(name, behind_a_lambda):
    model, inputs = Forked().double().eval(), torch.randn(6, 6).double().split(1)
    expected = [autograd_matrix(model, x) for x in inputs]
    fast = km.prepare((lambda x: model(x)) if behind_a_lambda else model, inputs[0])
    lazy = km.matrix(fast, inputs[0])
    CHANGES[name](model)
    assert_close(lazy.dense(), expected[0])
    assert_close([km.matrix(fast, x).dense() for x in inputs], expected)
    with pytest.raises(km.InvalidInput, match="changed since it was prepared"):
        km.matrix(fast, inputs[0] + 100)
    with pytest.raises(km.InvalidInput, match="changed since it was prepared"):
        km.matrix(fast, inputs[0], rule="tangent")


def test_a_change_that_is_undone_is_no_change():
    model, x = Forked().double().eval(), torch.randn(1, 6).double()
    fast, state = km.prepare(model, x), {k: t.clone() for k, t in model.state_dict().items()}
    model.rare.weight.data.zero_()
    model.load_state_dict(state)
    model(x)  # What the pass itself sets, such as a counter, is no change either.
    assert_close(km.matrix(fast, x + 100).dense(), autograd_matrix(model, x + 100))


def unseen_decision(x):
    """As a compiled kernel would: it reads and writes memory, and runs no operation."""
    out = torch.empty(1, dtype=torch.long)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        out.fill_(1 + far(x))
    return x * out


@torch.jit.script
def times_first(x, counts):
    listed: list[int] = counts.tolist()
    return x * listed[0]


def unseen_result(x):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        out = 1 + far(x).long()
    return x * out


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (unseen_decision, "no operation has filled"),
        (unseen_result, "cannot be recorded"),
        (lambda x: times_first(x, (1 + far(x)).view(1)), "TorchScript"),
        (lambda x: torch.fft.rfft(x).abs(), "complex"),
    ],
)
def test_what_cannot_be_replayed_is_recorded_anew(model, cause):
    x = torch.randn(1, 6).double()
    with pytest.warns(RuntimeWarning, match=f"cannot make this model faster.*{cause}"):
        fast = km.prepare(model, x)
    assert_close(km.matrix(fast, x + 100).dense(), autograd_matrix(model, x + 100))


def test_an_argument_that_may_hide_numbers_is_recorded_anew():
    class Box:
        def __init__(self, factor):
            self.factor = factor

    def model(x, box):
        return x * box.factor

    x = torch.ones(2)
    with pytest.warns(RuntimeWarning, match="neither a dense tensor nor a plain setting"):
        fast = km.prepare(model, (x, Box(2)))
    assert km.matrix(fast, (x, Box(3))).logits.tolist() == [3, 3]


def test_a_setting_among_the_arguments_counts():
    fast = km.prepare(lambda x, factor: x * factor, (torch.ones(2), 2))
    assert km.matrix(fast, (torch.ones(2), 3)).logits.tolist() == [3, 3]


def peeking(x):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        factor = 2 if far(x) else 1
    return x * factor


def test_the_comparison_catches_what_leaves_no_sign():
    x = torch.randn(1, 6).double()
    fast = km.prepare(peeking, x)
    for _ in range(3):
        km.matrix(fast, x + 1)
    for later in (x + 100, x):
        with pytest.raises(km.UnsupportedOperation, match="may be wrong"):
            km.matrix(fast, later)


def test_a_second_input_is_compared_before_any_is_served():
    def model(x):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            factor = float(x.sum())
        return x * factor

    fast = km.prepare(model, torch.ones(2))
    with pytest.warns(RuntimeWarning, match="follows more than the operations"):
        assert km.matrix(fast, torch.full((2,), 2.0)).logits.tolist() == [8, 8]


def test_more_branches_and_shapes_than_it_keeps():
    def model(x):
        return x.tanh() * int(x.argmax())

    fast = km.prepare(model, torch.randn(6).double())
    for length, _ in itertools.product([*range(2, 36), 6, 6], range(2)):
        x = torch.randn(length).double().index_fill(0, torch.randint(1, length, (1,)), 9)
        assert_close(km.matrix(fast, x, rule="tangent").dense(), autograd_matrix(model, x))


def test_a_change_to_one_of_several_models_or_in_half_precision():
    nets, x = (
        {way: nn.Linear(6, 2).bfloat16() for way in (False, True)},
        torch.ones(1, 6).bfloat16(),
    )
    gain = 1.0
    fast = km.prepare(lambda x: nets[bool(far(x))](x) * gain, x)
    gain = 1.05
    with pytest.raises(km.InvalidInput, match="changed since"):
        km.matrix(fast, x, rule="tangent")
    gain = 1.0
    assert is_replayed(km.matrix(fast, x, rule="tangent"))
    nets[True].weight.data.zero_()
    with pytest.raises(km.InvalidInput, match="changed since"):
        km.matrix(fast, x * 100)


def test_a_variable_with_no_value_yet():
    x = torch.ones(2)
    fast = km.prepare(lambda x: x * (later if far(x[None]) else 2), x)
    later = 3
    assert km.matrix(fast, x).logits.tolist() == [2, 2]


def test_integers_that_may_or_may_not_be_a_mask():
    table = nn.Embedding(20, 2).double()

    def model(ids):
        return (table(ids) + table(ids.cumsum(1) + ids)).sum(1)

    with warnings.catch_warnings(action="ignore"):
        fast, ids = km.prepare(model, torch.tensor([[0, 0, 0]])), torch.tensor([[3, 0, 2]])
        assert_close(km.matrix(fast, ids).dense(), km.matrix(model, ids).dense())


@torch.library.custom_op("replayed::steps", mutates_args=())
def steps(z: torch.Tensor) -> torch.Tensor:
    return z.floor()


def test_rules_of_your_own(monkeypatch):
    def model(x):
        return steps(x @ WEIGHT) + x

    monkeypatch.setitem(custom_rules, "replayed::steps", lambda freeze, z: freeze(z.floor()))
    example, x = torch.randn(2, 6).double().split(1)
    fast = km.prepare(model, example)
    for _ in range(2):
        found = km.matrix(fast, x)
        assert is_replayed(found)
        assert_close(found.dense(), km.matrix(model, x).dense())
        km.register_rule(steps)(lambda freeze, z: z * freeze(z.floor() / z))
