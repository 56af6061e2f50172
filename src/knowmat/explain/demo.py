"""The model and the picture for `knowmat demo`, with or without a network connection."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from matplotlib import cbook
from torch import Tensor, nn

from knowmat.api.functions import matrix
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.sample import Content, Sample
from knowmat.inputs import open_inputs
from knowmat.models import LoadedModel, ModelSpec, as_model

_NAME = "resnet18.a1_in1k"
_FILE = f"timm/{_NAME}", "model.safetensors"
_PATIENCE_SECONDS = 6
_SHAPES = ("disc", "square", "cross", "ring")


def timed_demo(say: Callable[[str], None]) -> tuple[KnowledgeMatrix, float]:
    """The demo's whole matrix, and the seconds that it took once the kernels were warm."""
    model, sample = demo_case(say)
    prepared = model.prepare(sample)
    say("Warming up. The first run on a machine may compile kernels, once.")
    matrix(model.module, prepared.x).dense()
    start = time.perf_counter()
    result = matrix(model.module, prepared.x)
    result.dense()
    seconds = time.perf_counter() - start
    about = result.about | model.about(result.classes) | prepared.about
    return result.replaced(about=about), seconds


def demo_case(say: Callable[[str], None]) -> tuple[LoadedModel, Sample]:
    """ResNet-18 and matplotlib's photograph, or else a small network trained here and a drawing."""
    if weights := _pretrained_weights(say):
        photograph = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
        return ModelSpec(f"timm:{_NAME}", weights).load(), open_inputs(photograph)[0]
    say("The model hub cannot be reached. Training a small network on drawn shapes instead.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = _trained_on_shapes()
        label = _SHAPES.index("cross")
        picture = _drawn(torch.tensor([label]))[0]
    model = replace(as_model(network), name="a small CNN", class_names=_SHAPES)
    return model, Sample("a drawn cross", partial(Content, picture, pixels=True), label)


def _pretrained_weights(say: Callable[[str], None]) -> str | None:
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(*_FILE), str):
        return cached
    answers = []

    def ask() -> None:
        # Offline mode, name resolution, proxies and the hub itself all fail with other errors.
        with suppress(Exception):
            url = hub.hf_hub_url(*_FILE)
            answers.append(hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS))

    # The client's retries, and name resolution, can take minutes whatever the timeout.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    if answers:
        say("Downloading ResNet-18 (47 MB), once.")
        with suppress(Exception):
            return hub.hf_hub_download(*_FILE)
    return None


def _drawn(labels: Tensor) -> Tensor:
    """(N, 3, 32, 32): each shape in a bright colour, at a random place and size, on dark noise."""
    count = len(labels)
    centre, radius = 12 + 8 * torch.rand(2, count, 1, 1), 7 + 3 * torch.rand(count, 1, 1)
    down = (torch.arange(32.0)[:, None] - centre[0]).abs() / radius
    across = (torch.arange(32.0) - centre[1]).abs() / radius
    distance, box = down.hypot(across), down.maximum(across)
    cross = (box < 1) & (down.minimum(across) < 0.3)
    masks = torch.stack([distance < 1, box < 0.9, cross, (distance - 0.8).abs() < 0.2])
    mask = masks[labels, torch.arange(count), None]
    return mask * (0.4 + 0.45 * torch.rand(count, 3, 1, 1)) + 0.15 * torch.rand(count, 3, 32, 32)


def _trained_on_shapes() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 8), (8, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 5, 2, 2), nn.BatchNorm2d(outputs), nn.ReLU()]
    network = nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(_SHAPES))
    )
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(80):
        labels = torch.arange(32) % len(_SHAPES)
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(_drawn(labels)), labels).backward()
        optimiser.step()
    return network.eval()
