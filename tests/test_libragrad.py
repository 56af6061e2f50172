"""The peer that `benchmarks.heatmaps` scores is the published method: its terms are complete."""

import pytest
import torch
from torch import nn

from benchmarks.libragrad import fullgrad_plus, terms
from tests.support import randomised


def tiny_vit(attention="eager"):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=12,
        image_size=28,
        patch_size=2,
        num_labels=3,
        attn_implementation=attention,
    )
    model = randomised(transformers.ViTForImageClassification(config)).double()
    model.register_forward_hook(lambda _, __, output: output.logits)
    return model, [module for module in model.modules() if hasattr(module, "layernorm_before")]


def image():
    return torch.randn(1, 3, 28, 28, generator=torch.Generator().manual_seed(0)).double()


def test_the_first_input_and_the_biases_of_a_vit_sum_to_its_logit():
    model, blocks = tiny_vit()
    inputs, biases = terms(model, blocks, image(), 1)
    total = inputs[0].sum() + sum(bias.sum() for bias in biases)
    torch.testing.assert_close(total, model(image())[0, 1], rtol=1e-12, atol=1e-12)


def test_the_map_of_a_relu_network_holds_each_term_that_has_a_position():
    stem = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)
    )
    block = nn.Sequential(nn.Conv2d(4, 4, 4, 4, bias=False), nn.BatchNorm2d(4), nn.ReLU(True))
    head = nn.Linear(4 * 7 * 7, 3)
    model = randomised(nn.Sequential(stem, block, nn.Flatten(), head), (3, 28, 28)).double()
    middle = stem(image()).detach().requires_grad_()
    logit = model[1:](middle)[0, 1]
    second_input = (middle * torch.autograd.grad(logit, middle)[0]).sum()
    heatmap = fullgrad_plus(model, [stem, block], image(), 1)
    expected = logit - head.bias[1] + second_input
    torch.testing.assert_close(heatmap.sum(), expected, rtol=1e-12, atol=1e-12)


def test_fused_attention_is_refused():
    with pytest.raises(ValueError, match="eager"):
        terms(*tiny_vit("sdpa"), image(), 1)
