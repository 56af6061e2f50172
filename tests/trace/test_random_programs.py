"""Random programs of views, in-place writes and operations, held to autograd."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import knowmat as km
from knowmat.trace.record import record
from tests.support import is_replayed

SIDE = 4
WEIGHT = (
    torch.randn(SIDE, SIDE, dtype=torch.float64, generator=torch.Generator().manual_seed(1)) / 2
)
ORDER = torch.tensor([2, 0, 0, 3])

# Every value is (samples, SIDE, SIDE). A view shares memory with its argument.
VIEWS = [
    lambda a, b: a.mT,
    lambda a, b: a.view_as(a),
    lambda a, b: a[:, None].squeeze(1),
    lambda a, b: a.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2),
]
OPERATIONS = [
    lambda a, b: a + 0.5 * b,
    lambda a, b: a * b.tanh(),
    lambda a, b: a / (2 + b.square()),
    lambda a, b: a @ WEIGHT + 1,
    lambda a, b: a.softmax(2) @ b,
    lambda a, b: F.gelu(a + 0.1),
    lambda a, b: (a - 0.1).relu(),
    lambda a, b: torch.where(b > 0.123, a, -b),
    lambda a, b: a[:, ORDER].flip(2),
    lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
    lambda a, b: a[:, :1].expand_as(a) - b.mean(2, keepdim=True),
    lambda a, b: F.layer_norm(a + WEIGHT, (SIDE,)),
    lambda a, b: a.cumsum(1).roll(1, 2),
    lambda a, b: F.max_pool1d(a + WEIGHT, 3, 1, 1),
    lambda a, b: F.conv1d(a, WEIGHT[..., None].expand(-1, -1, 3), padding=1),
    lambda a, b: a.logsumexp(1, keepdim=True) + b.sin(),
]
WRITES = [
    lambda a, b: a.add_(b),
    lambda a, b: a[:, 1].copy_(b[:, 2]),
    lambda a, b: a[:, :, ::2].mul_(-1.5),
    lambda a, b: a.diagonal(0, 1, 2).fill_(0.7),
    lambda a, b: a.masked_fill_(b > 0.321, 0.2),
    lambda a, b: a[:, 2:].sub_(b[:, :2]),
    lambda a, b: a.index_add_(1, ORDER, b),
]
DECISIONS = [
    lambda a, b: a * (b > 0.123).sum(1, keepdim=True).double().sqrt(),
    lambda a, b: a.gather(2, (b + WEIGHT).argsort(2).flip(1)),
    lambda a, b: torch.cat([a[:, :2], (b[:, 2:] < 0.321).double()], 1),
    lambda a, b: a.index_add(1, (b + WEIGHT).argmax(2)[0], b),
    lambda a, b: a[:, :2].copy_((b[:, 1:3] > 0.123) * 2.5)._base,
]
ACROSS_SAMPLES = [lambda a, b: a.cummax(0)[0], lambda a, b: a * (b.roll(1, 0) > 0.123)]


def programs(steps):
    place = st.integers(0, 99)
    return st.lists(st.tuples(st.sampled_from(steps), place, place), min_size=1, max_size=10)


def run(program, x):
    """Operations get copies, since autograd needs what they read to stay unchanged."""
    values = [x.clone()]
    for step, first, second in program:
        a, b = values[first % len(values)], values[second % len(values)].clone()
        if step in WRITES:
            step(a, b)
        else:
            values.append(step(a, b) if step in VIEWS else step(a.clone(), b).clone())
    return sum((number + 1) * value for number, value in enumerate(values)).flatten(1)


def inputs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, SIDE, SIDE, dtype=torch.float64, generator=generator)


@settings(max_examples=150)
@given(program=programs(VIEWS + OPERATIONS + WRITES), seed=st.integers(0, 99))
def test_tangent_is_autograd_and_every_rule_sums(program, seed):
    x = inputs(1, seed)
    jacobian = torch.autograd.functional.jacobian(lambda x: run(program, x), x).view(16, 16)
    with warnings.catch_warnings(action="ignore"):
        rules = {
            r: km.matrix(lambda x: run(program, x), x, rule=r).dense() for r in ("tangent", "chord")
        }
    torch.testing.assert_close(rules["tangent"][:, :-1], jacobian * x.flatten())
    for matrix in rules.values():
        torch.testing.assert_close(matrix.sum(1), run(program, x)[0])


@settings(max_examples=60)
@given(program=programs(VIEWS + OPERATIONS + WRITES), seed=st.integers(0, 99))
def test_the_secant_sums_from_any_baseline_alone_and_in_a_batch(program, seed):
    x, background = inputs(3, seed).split([1, 2])
    background[:, ::2, 1] = x[:, ::2, 1]
    each = [km.matrix(lambda x: run(program, x), x, baseline=b).dense() for b in background]
    for matrix, b in zip(each, background, strict=True):
        torch.testing.assert_close(matrix.sum(1), run(program, x)[0])
        torch.testing.assert_close(matrix[:, -1], run(program, b[None])[0], rtol=0, atol=0)
        assert not matrix[:, :-1][:, (x == b).flatten()].any()
    mean = km.matrix(lambda x: run(program, x), x, baseline=background).dense()
    torch.testing.assert_close(mean, (each[0] + each[1]) / 2)


@settings(max_examples=100)
@given(program=programs(VIEWS + OPERATIONS + WRITES + ACROSS_SAMPLES), seed=st.integers(0, 99))
def test_samples_count_as_apart_only_if_they_are(program, seed):
    batch = inputs(4, seed)
    if record(lambda x: run(program, x), batch, batched=True).apart:
        assert not any(step in ACROSS_SAMPLES for step, _, _ in program)
        alone = torch.cat([run(program, x[None]) for x in batch])
        torch.testing.assert_close(run(program, batch), alone)


@settings(max_examples=60)
@given(
    program=programs(VIEWS + OPERATIONS + WRITES + DECISIONS),
    rule=st.sampled_from(["chord", "tangent", "hybrid", "paper", "secant"]),
    seed=st.integers(0, 99),
)
def test_a_replay_equals_a_fresh_recording(program, rule, seed):
    example, x, y, b = inputs(4, seed).split(1)
    model, baseline = partial(run, program), b if rule == "secant" else None
    with warnings.catch_warnings(action="ignore"):
        fast = km.prepare(model, example, rule)
        # All are made before any is used, since they come from one tape.
        replays = [km.matrix(fast, z, rule=rule, baseline=baseline) for z in (x, y)]
        for z, found in zip((x, y), replays, strict=True):
            assert is_replayed(found)
            fresh = km.matrix(model, z, rule=rule, baseline=baseline)
            torch.testing.assert_close(found.dense(), fresh.dense())


def test_a_slice_of_pytorchs_own_operations():
    opinfo = pytest.importorskip("benchmarks.opinfo")
    cases = opinfo.database(every=True)
    with warnings.catch_warnings(action="ignore"):
        found = {name: opinfo.verdicts_on(cases[name](), 1) for name in sorted(cases)[::16]}
    verdicts = [(name, *verdict) for name, own in found.items() for verdict in own]
    assert [v for v in verdicts if v[1] not in ("right", "refused by name")] == []
    assert sum(v[1] == "right" for v in verdicts) > 0.85 * len(verdicts) > 80
