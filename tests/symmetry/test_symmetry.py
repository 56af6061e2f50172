import copy
import dataclasses
import functools
import io
import types
import warnings

import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from knowmat.symmetry import _draft, deepen, fold, permute, rescale, teleport, widen
from tests.support import autograd_matrix, logits_of, randomised, relative
from tests.symmetry.zoo import ZOO, Custom, built, conv, mlp, pooled

signed = functools.partial(teleport, signs=True)
ALWAYS = {"teleport": signed, "permute": permute, "rescale": rescale, "widen": widen}
ALWAYS["deepen"] = functools.partial(deepen, layers=2)
ALL = ALWAYS | {"fold": fold}
MOVE_FEATURES = ("teleport", "permute", "rescale")


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def same_outputs(new, old, x):
    with torch.no_grad():
        return relative(logits_of(new(x)), logits_of(old(x))) < 1e-10


def changed(new, old):
    """The names of the original's parameters that the result lacks or holds with other values."""
    after = dict(getattr(new, "model", new).named_parameters())
    return {n for n, p in old.named_parameters() if n not in after or not torch.equal(after[n], p)}


def count(model):
    return sum(p.numel() for p in model.parameters())


def hugging_face_resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
    return transformers.ResNetForImageClassification(config)


NETWORKS = {
    "resnet": lambda: torchvision.models.resnet18(num_classes=3),
    "densenet": lambda: torchvision.models.DenseNet(8, (3, 3, 3, 3), 16, num_classes=3),
    "googlenet": lambda: torchvision.models.GoogLeNet(3, False, True, init_weights=False),
    "timm-densenet": lambda: timm.create_model("densenet121", num_classes=3, block_config=(2, 2)),
    "timm-efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=3),
    "hf-resnet": hugging_face_resnet,
}


@pytest.fixture(scope="module", params=NETWORKS)
def network(request):
    torch.manual_seed(0)
    model, x = randomised(NETWORKS[request.param]().double(), (3, 32, 32)), noise(1, 3, 32, 32)
    return request.param, model, x, km.matrix(model, x).dense(), km.features(model, x)


@pytest.mark.parametrize("name", ALL)
def test_published_architectures_keep_their_matrix(network, name):
    kind, model, x, matrix, features = network
    new = ALL[name](model, x)
    after = km.matrix(new, x)
    assert matrix[:, :-1].norm() > 1e-3 * matrix.norm()
    assert relative(after.dense(), matrix) < 1e-10
    assert relative(after.logits, matrix.sum(1)) < 1e-10
    assert same_outputs(new, model, noise(3, 3, 40, 36))
    # No positive factor passes through SiLU.
    if name in MOVE_FEATURES and (kind, name) != ("timm-efficientnet", "rescale"):
        assert relative(km.features(new, x), features) > 0.1
        assert len(changed(new, model)) == len(list(model.parameters())) - 1
    elif name == "fold":
        assert changed(new, model)
    elif name != "rescale":
        assert count(new) > count(model)


@pytest.mark.parametrize("name", ALWAYS)
@pytest.mark.parametrize("kind", ZOO)
def test_hand_written_models_keep_their_jacobian(kind, name):
    model, x, y = built(kind), noise(1, 3, 8, 8), noise(1, 3, 8, 8)
    new = ALL[name](model, x)
    assert relative(autograd_matrix(new, y), autograd_matrix(model, y)) < 1e-10
    assert same_outputs(new, model, noise(5, 3, 8, 8))
    if name == "deepen":
        assert count(new) > count(model)
    else:
        head = f"{len(model) - 1}.weight" if isinstance(model, nn.Sequential) else "head.weight"
        assert head in changed(new, model)


@pytest.mark.parametrize("kind", ["mlp", "residual", "reused", "grouped"])
def test_fold_removes_batch_norms(kind):
    model, x = built(kind), noise(1, 3, 8, 8)
    new = fold(model, x)
    assert type(new) is type(model)
    assert not any("running_mean" in key for key in new.state_dict())
    assert relative(autograd_matrix(new, x), autograd_matrix(model, x)) < 1e-10


def test_fold_leaves_a_norm_whose_input_has_another_reader():
    def forward(m, x):
        h = m.first(x)
        return m.after(m.second(m.shared(h) + h))

    parts = {"first": nn.Linear(3, 4), "shared": nn.BatchNorm1d(4), "second": nn.Linear(4, 2)}
    model = randomised(Custom(forward, **parts, after=nn.BatchNorm1d(2)).double(), (3,))
    new = fold(model, noise(1, 3))
    assert isinstance(new.shared, nn.BatchNorm1d) and isinstance(new.after, nn.Identity)


@pytest.mark.parametrize(
    "activation", [nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.Softplus, nn.Hardtanh, nn.ELU]
)
def test_teleport_takes_any_activation(activation):
    model, x = randomised(mlp(activation).double()), noise(6)
    new = signed(model, x)
    factors = new.model[0].bias / model[0].bias
    assert factors.min() < 0 < factors.max()
    assert relative(new.model[0].weight, factors[:, None] * model[0].weight) < 1e-14
    assert relative(km.matrix(new, x).dense(), km.matrix(model, x).dense()) < 1e-10


def test_radius_and_limit_bound_the_factors():
    model, x = randomised(mlp().double()), noise(6)
    near = teleport(model, x, radius=0.1).model[0].bias / model[0].bias
    assert 0.01 < (near - 1).abs().max() <= 0.1
    far = rescale(model, x, limit=100)[0].bias / model[0].bias
    assert 1 < far.log10().abs().max() <= 2


@pytest.mark.parametrize("name", ["vit", "torchvision-vit", "convnext"])
def test_transformers_get_what_can_be_done(name):
    if name == "torchvision-vit":
        model = torchvision.models.VisionTransformer(32, 16, 2, 2, 8, 16, num_classes=3)
    else:
        size = {"img_size": 32, "depth": 2} if name == "vit" else {}
        model = timm.create_model(f"test_{name}", num_classes=3, **size)
    model, x = randomised(model.double()), noise(1, 3, 32, 32)
    matrix = km.matrix(model, x).dense()
    for symmetry in (signed, permute, rescale, widen):
        new = symmetry(model, x)
        assert changed(new, model)
        assert relative(km.matrix(new, x).dense(), matrix) < 1e-10


@given(st.lists(st.sampled_from(list(ALWAYS)), max_size=3), st.integers(0, 3), st.integers())
def test_symmetries_compose(names, place, seed):
    model, x = built("residual"), noise(1, 3, 8, 8)
    names.insert(place, "fold")
    new = model
    for name in names:
        try:
            new = ALL[name](new, x, seed)
        except km.UnsupportedOperation as error:
            assert "fold can change nothing" in str(error)  # deepen came between layer and norm.
    assert relative(autograd_matrix(new, x), autograd_matrix(model, x)) < 1e-10


@pytest.mark.parametrize("name", ALL)
def test_the_result_is_an_ordinary_module(name):
    model = randomised(pooled(conv(3, 6), nn.BatchNorm2d(6), nn.ReLU(True), width=6), (3, 8, 8))
    with torch.inference_mode():
        new = ALL[name](model, torch.randn(1, 3, 8, 8))
    assert (type(new) is nn.Sequential) == (name not in ("teleport", "deepen"))
    assert not any(module.training for module in new.modules())
    file = io.BytesIO()
    torch.save(new, file)
    file.seek(0)
    x = noise(2, 3, 5, 9)
    for other in (copy.deepcopy(new), torch.load(file, weights_only=False), new):
        assert relative(other.double()(x), model(x.float())) < 1e-5
    new(x).sum().backward()
    assert all(p.grad is not None for p in new.parameters())


@pytest.mark.parametrize("name", ALL)
def test_everything_is_left_as_found_and_the_seed_decides(name):
    model, x = built("residual"), noise(1, 3, 8, 8)
    before, state, given_x = copy.deepcopy(model), torch.get_rng_state(), x.clone()
    first, again, other = (ALL[name](model, x, seed) for seed in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(x, given_x)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)

    def flat(module):
        return torch.nn.utils.parameters_to_vector(module.parameters())

    assert torch.equal(flat(first), flat(again))
    assert torch.equal(flat(first), flat(other)) == (name == "fold")


def test_widen_states_the_new_sizes():
    new = widen(built("residual"), noise(1, 3, 8, 8), factor=2.5)
    assert new.stem.out_channels == new.norm.num_features == new.head.in_features == 15


def test_a_permuted_state_dict_loads_into_the_original_class():
    model, x = built("split"), noise(1, 3, 8, 8)
    other = built("split")
    other.load_state_dict(permute(model, x).state_dict())
    assert changed(other, model) and same_outputs(other, model, x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.net(x) if x.sum() > 0 else x[:4],
        lambda m, x: m.net(x * float(x.max())),
        lambda m, x: m.net(torch.from_numpy(x.numpy())),
        lambda m, x: m.net(x) * len(x[x > 0]),
    ],
)
def test_control_flow_on_the_input_is_refused(forward):
    with pytest.raises(km.UnsupportedOperation, match="depends on its input"):
        permute(Custom(forward, net=mlp().double()).eval(), noise(6))


def test_another_path_at_another_size_is_refused_when_it_is_taken():
    model = Custom(lambda m, x: m.net(x if len(x) < 4 else x.tanh()), net=mlp(nn.Tanh).double())
    new = teleport(model, noise(1, 6))
    with pytest.raises(km.UnsupportedOperation, match="another path"):
        new(noise(4, 6))


@dataclasses.dataclass(slots=True)
class Extras:
    hidden: torch.Tensor


@pytest.mark.parametrize("name", ["teleport", "permute", "rescale", "widen"])
@pytest.mark.parametrize("holder", [Extras, types.SimpleNamespace])
def test_an_output_inside_an_object_stays_as_it_is(name, holder):
    def forward(m, x):
        hidden = m.net[:4](x)
        return m.net[4](hidden), holder(hidden=hidden)

    model, x = randomised(Custom(forward, net=mlp()).double()), noise(3, 6)
    new = ALL[name](model, x[:1])
    assert changed(new, model)
    assert relative(new(x)[1].hidden, model(x)[1].hidden) < 1e-10


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_function_is_refused_even_where_its_branch_is_off():
    scripted = torch.jit.trace(lambda z: z.relu(), noise(1, 4))

    def forward(m, x):
        return m.net(x) + (m.late(scripted(m.side(x))) - 100).relu()

    model = Custom(forward, net=mlp(), side=nn.Linear(6, 4), late=nn.Linear(4, 4)).double().eval()
    with pytest.raises(km.UnsupportedOperation, match=r"`relu`.*TorchScript"):
        permute(model, noise(1, 6))


@pytest.mark.parametrize("name", ["teleport", "permute", "rescale", "widen"])
def test_a_layer_that_the_example_does_not_reach_is_named(name):
    def forward(m, x):
        return (m.few if len(x) < 4 else m.many)(m.net(x).relu())

    model = Custom(forward, net=mlp(), few=nn.Linear(4, 2), many=nn.Linear(4, 2)).double().eval()
    with pytest.warns(UserWarning, match="'many.weight' at x") as caught:
        ALL[name](model, noise(1, 6))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        ALL[name](built("raw").requires_grad_(False), noise(1, 3, 8, 8))


def test_teleport_adds_no_batch_axis():
    def forward(m, x):
        return m.head(torch.cat([m.net(x), m.side(x)], -1).tanh())

    model = Custom(forward, net=mlp(), side=nn.Linear(6, 2), head=nn.Linear(6, 3)).double().eval()
    new, x = teleport(model, noise(1, 6)), noise(6)
    assert new(x).shape == (3,) and same_outputs(new, model, x)


def test_a_wrong_result_is_withheld(monkeypatch):
    monkeypatch.setattr(_draft.Draft, "write", lambda self, name, _: self.weights[name].mul_(1.01))
    with pytest.raises(km.Inexact, match="withheld"):
        rescale(mlp(), torch.randn(6))


@pytest.mark.parametrize(
    ("name", "model", "cause"),
    [
        ("rescale", mlp(nn.Tanh), "`tanh`"),
        ("teleport", nn.Linear(6, 2), "no free hidden neuron"),
        ("permute", nn.Linear(6, 2), "no free hidden neuron"),
        ("widen", nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.Linear(4, 2)), "layer_norm"),
        ("deepen", nn.ReLU(), "linear layer"),
        ("fold", mlp(), "no batch norm"),
    ],
)
def test_nothing_to_change_is_said(name, model, cause):
    with pytest.raises(km.UnsupportedOperation, match=f"can change nothing.*{cause}"):
        ALL[name](model, torch.randn(1, 6))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(6), nn.RReLU()])
def test_training_mode_is_refused(layer):
    model = pooled(conv(3, 6), layer, width=6)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(km.TrainingMode, match="eval"):
        permute(model, torch.randn(1, 3, 8, 8))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: teleport(lambda z: m(z), x),
        lambda m, x: teleport(m, x.numpy()),
        lambda m, x: teleport(m, x * torch.nan),
        lambda m, x: teleport(m, x[:5]),
        lambda m, x: teleport(m, x, seed=0.5),
        lambda m, x: teleport(m, x, radius=0),
        lambda m, x: rescale(m, x, limit=1),
        lambda m, x: widen(m, x, factor=float("nan")),
        lambda m, x: deepen(m, x, layers=0),
        lambda m, x: deepen(m, x, layers=4),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(km.InvalidInput):
        call(mlp(), torch.randn(6))


def test_a_width_past_memory_is_refused():
    with pytest.raises(km.TooLarge, match="smaller factor"):
        widen(mlp(), torch.randn(6), factor=1e7)
    with pytest.raises(km.TooLarge, match="fewer layers"):
        deepen(nn.Linear(1, 10**6), torch.randn(1))
