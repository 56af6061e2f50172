"""Real weights, real photographs and real text, in float32."""

import pytest
import timm
import torch
import transformers
from matplotlib import cbook
from PIL import Image

import knowmat as km
from benchmarks import inside
from knowmat.contract.backends.live import Live
from tests.support import assert_every_cut_gives_the_logits, autograd_matrix, relative

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture(scope="module")
def portrait():
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        return timm.data.create_transform(224)(Image.open(file).convert("RGB"))[None]


def test_resnet18_whole_matrix(portrait):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    M = km.matrix(model, portrait)
    rows = [0, 457, 652, 999]
    assert relative(M.dense()[rows], autograd_matrix(model, portrait, rows)) < 1e-5
    assert M.residual < 1e-5
    assert isinstance(M.slope._chooser.ranked(1000)[0], Live), "auto chose the live kernels"
    assert M.slope.head().shape[1] < 512


def test_resnet50_on_a_photograph(photos):
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    x = timm.data.create_transform(224)(Image.open(photos[3]).convert("RGB"))[None]
    M = km.matrix(model, x, "top16")
    assert relative(M.dense()[:2], autograd_matrix(model, x, M.classes[:2])) < 1e-5
    assert M.residual < 1e-5
    assert_every_cut_gives_the_logits(km.matrix(model, x, "top1"), 1e-4)


def test_vit(portrait):
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    M = km.matrix(model.eval(), portrait, "top2")
    assert M.grouped("patch").shape == (2, 197)
    assert_every_cut_gives_the_logits(M, 1e-4)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilgpt2", "CausalLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification"),
    ],
)
def test_language_models(name, kind):
    lm = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The film was long, and I loved every", return_tensors="pt").input_ids

    def model(e):
        logits = lm(inputs_embeds=e).logits
        return logits[:, -1] if kind == "CausalLM" else logits

    M = km.matrix(model, lm.get_input_embeddings()(ids), "top2")
    assert M.grouped("token")[:, :-1].abs().min() > 0
    assert_every_cut_gives_the_logits(M, 1e-4)


def test_gpt2s_name_movers_and_patching():
    """The heads are those of Wang et al. 2022, "Interpretability in the Wild"."""
    task = inside.NameTask.load()
    model, clean, corrupt = task.case(*inside.PROMPTS[0])
    heads = torch.cat(list(km.matrix(model, clean).heads().values()))
    ranked = [divmod(head, 12) for head in heads[:, :, -1].flatten().argsort().tolist()]
    assert ranked[-2:] == [(10, 0), (9, 6)], "name movers"
    assert {(10, 7), (11, 10)} <= set(ranked[:3]), "negative name movers"

    layers = [f"transformer.h.{number}" for number in (0, 4, 8, 10)]
    real = task.real(model, clean, corrupt, layers)
    for rule in ("hybrid", "secant"):
        estimated = inside.estimated(model, clean, corrupt, layers, rule)
        assert torch.corrcoef(torch.stack([estimated, real]))[0, 1] > 0.95
