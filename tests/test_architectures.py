"""Whole unmodified architectures, with redrawn weights, in float64."""

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

import knowmat as km
from tests.support import (
    assert_every_cut_gives_the_logits,
    autograd_matrix,
    logits_of,
    randomised,
    relative,
)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            return nn.Sequential(
                nn.Conv2d(before, after, 3, 1, 1), nn.BatchNorm2d(after), nn.ReLU(True)
            )

        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 32)])
        self.grow = nn.ConvTranspose2d(32, 16, 2, 2)
        self.up = nn.ModuleList([block(32, 8), block(16, 8)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        top = self.down[0](x)
        middle = self.down[1](F.max_pool2d(top, 2))
        h = self.up[0](torch.cat([self.grow(self.down[2](F.max_pool2d(middle, 2))), middle], 1))
        h = F.interpolate(h, scale_factor=2, mode="bilinear")
        return self.head(self.up[1](torch.cat([h, top], 1)))


class SparseAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        z = self.encode(x - self.decode.bias).relu()
        top = z.topk(5)
        return self.decode(torch.zeros_like(z).scatter_(-1, top.indices, top.values))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 16, 2, batch_first=True), nn.Linear(16, 10)

    def forward(self, x):
        return 4 * self.head(self.lstm(x)[1][0][-1])


class OnEmbeddings(nn.Module):
    def __init__(self, kind, **config):
        super().__init__()
        sizes = {
            "vocab_size": 50,
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
        }
        self.lm = kind(kind.config_class(**sizes, bos_token_id=0, eos_token_id=0, **config))

    def forward(self, e):
        logits = self.lm(inputs_embeds=e).logits
        return logits[:, -1] if logits.ndim == 3 else logits


def vision(name, side=64, **options):
    return lambda: torchvision.models.get_model(name, num_classes=10, **options), (3, side, side)


def language(kind, **config):
    return lambda **more: OnEmbeddings(getattr(transformers, kind), **config, **more), (7, 32)


PIECEWISE_LINEAR = {
    "alexnet": vision("alexnet", 96),
    "vgg11": vision("vgg11", 32),
    "resnet18": vision("resnet18"),
    "resnet50": vision("resnet50"),
    "resnet152": vision("resnet152"),
    "densenet121": vision("densenet121"),
    "googlenet": vision("googlenet", init_weights=False, transform_input=True),
    "inception_v3": vision("inception_v3", 107, init_weights=False, transform_input=True),
    "shufflenet": vision("shufflenet_v2_x0_5"),
    "unet": (UNet, (3, 16, 16)),
    "sparse autoencoder": (SparseAutoencoder, (16,)),
}
SMOOTH = {
    "mobilenet_v2": vision("mobilenet_v2", width_mult=0.35),
    "mobilenet_v3": vision("mobilenet_v3_small"),
    "efficientnet": vision("efficientnet_b0"),
    "convnext": (lambda: timm.create_model("convnext_atto", num_classes=10), (3, 64, 64)),
    "vit": (lambda: torchvision.models.VisionTransformer(64, 16, 3, 4, 64, 128), (3, 64, 64)),
    "swin": (
        lambda: torchvision.models.SwinTransformer([4, 4], 24, [2, 2], [3, 6], [7, 7]),
        (3, 64, 64),
    ),
    "mixer": (lambda: timm.create_model("mixer_s16_224", img_size=64, num_classes=10), (3, 64, 64)),
    "gpt2": language("GPT2LMHeadModel"),
    "llama": language("LlamaForCausalLM", intermediate_size=48, num_key_value_heads=2),
    "bert": language("BertForSequenceClassification", intermediate_size=48, num_labels=10),
    "lstm": (Recurrent, (12, 6)),
}
ROWS = [1, 8]


def prepared(make, shape):
    model = randomised(make(), shape).requires_grad_(False)
    x = torch.randn(1, *shape)
    assert 0.05 < logits_of(model(x)).std() < 50, "logits of order 1"
    live, dense = (km.matrix(model, x, ROWS, backend=b).dense() for b in ("live", "dense"))
    assert relative(live[:, :-1], dense[:, :-1]) < 1e-5
    return model.double(), x.double()


@pytest.mark.parametrize("name", PIECEWISE_LINEAR)
def test_piecewise_linear_models_equal_jacrev_times_input(name):
    model, x = prepared(*PIECEWISE_LINEAR[name])
    M = km.matrix(model, x, ROWS)
    jacobian = torch.func.jacrev(lambda z: model(z).flatten()[ROWS])(x)
    assert relative(M.dense()[:, :-1], (jacobian * x).flatten(1)) < 1e-10
    assert M.is_germ
    assert_every_cut_gives_the_logits(M, 1e-10)


@pytest.mark.parametrize("name", SMOOTH)
def test_any_architecture(name):
    model, x = prepared(*SMOOTH[name])
    tolerance = 1e-6 if name == "llama" else 1e-10  # Llama's norms cast to float32.
    M = km.matrix(model, x, ROWS)
    assert relative(M.dense().sum(1), model(x)[0, ROWS]) < tolerance
    assert M.dense()[:, :-1].any()
    by_tangent = km.matrix(model, x, ROWS, "tangent")
    tangent, expected = by_tangent.dense(), autograd_matrix(model, x, ROWS)
    for found in (M, by_tangent, *([km.matrix(model, x, ROWS, "hybrid")] if M.heads() else [])):
        assert_every_cut_gives_the_logits(found, tolerance)
    assert bool(M.heads()) == (name in ("vit", "swin", "gpt2", "llama", "bert"))
    assert relative(tangent[:, :-1], expected[:, :-1]) < tolerance
    assert relative(tangent, expected) < tolerance


def test_batch_norm_before_a_transposition_against_finite_differences():
    """Autograd is no oracle here: PyTorch 2.14 gets this gradient wrong on the CPU."""
    norm, head = randomised(nn.BatchNorm2d(4)).double(), nn.Linear(4, 2).double()

    def model(x):
        return head(norm(x).flatten(2).transpose(1, 2).contiguous())

    x = torch.randn(1, 4, 3, 3, dtype=torch.float64)
    steps = torch.eye(36, dtype=torch.float64).view(36, 4, 3, 3)
    expected = (model(x + steps) - model(x)).flatten(1).T
    assert relative(km.matrix(model, x).effective()[:, :-1], expected) < 1e-12


def test_grouped_experts_equal_experts_in_a_loop():
    make, shape = language("MixtralForCausalLM", intermediate_size=48, num_key_value_heads=2)
    x = torch.randn(1, *shape)
    looped, grouped = (
        km.matrix(randomised(make(experts_implementation=kind)), x, ROWS).dense()
        for kind in ("eager", "grouped_mm")
    )
    assert relative(grouped, looped) < 1e-5


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_eager_and_fused_attention_give_one_matrix(name):
    make, shape = SMOOTH[name]
    x = torch.randn(1, *shape, dtype=torch.float64)
    eager, fused = (
        km.matrix(randomised(make(attn_implementation=kind)).double(), x)
        for kind in ("eager", "sdpa")
    )
    assert relative(eager.dense(), fused.dense()) < (1e-6 if name == "llama" else 1e-10)
    assert eager.grouped("token")[:, :-1].abs().min() > 0


def faster_rcnn():
    from torchvision.models import detection

    options = {"min_size": 64, "max_size": 64, "rpn_post_nms_top_n_test": 6, "box_score_thresh": 0}
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None, num_classes=3, **options
    )
    randomised(model.backbone, (3, 64, 64))
    model.eval().double()
    return (lambda x: model(x)[0]["scores"][:3].logit()), torch.rand(1, 3, 64, 64)


def spectrogram_classifier():
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    head, window = randomised(nn.Sequential(*layers)).double(), torch.hann_window(64).double()

    def model(wave):
        power = torch.stft(wave, 64, 32, window=window, return_complex=True).abs() ** 2
        return head((power + 1e-3).log()[:, None])

    return model, torch.randn(1, 800)


def qwen3_5():
    if not hasattr(transformers, "Qwen3_5TextConfig"):
        pytest.skip("this transformers has no Qwen3.5")
    sizes = dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 8)
    heads = ["attention_heads", "key_value_heads"]
    sizes |= {f"num_{name}": 2 for name in heads} | {"linear_num_key_heads": 2}
    config = transformers.Qwen3_5TextConfig(
        vocab_size=6, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
        linear_num_value_heads=2, layer_types=["linear_attention", "full_attention"], **sizes,
    )  # fmt: skip
    lm = randomised(transformers.Qwen3_5ForCausalLM(config)).double()
    return (lambda e: lm(inputs_embeds=e).logits[:, -1]), torch.randn(1, 5, 16)


# Qwen3.5 casts to float32 inside.
@pytest.mark.parametrize(
    ("make", "tolerance"), [(faster_rcnn, 1e-9), (spectrogram_classifier, 1e-10), (qwen3_5, 1e-5)]
)
def test_regions_spectra_and_solves_on_the_way(make, tolerance):
    model, x = make()
    x = x.double()
    chord, tangent = (km.matrix(model, x, rule=rule) for rule in ("chord", "tangent"))
    assert relative(tangent.dense()[:, :-1], autograd_matrix(model, x)[:, :-1]) < tolerance
    assert chord.dense()[:, :-1].any()
    assert chord.residual < tolerance
