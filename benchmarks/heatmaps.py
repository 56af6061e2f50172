"""Heat maps beside other tools' on photographs, by the score of `knowmat.faithfulness`.

    python -m benchmarks.heatmaps [MODEL ...] [--methods NAME ...] [--json FILE] [--choosing]

It takes every second photograph, from the second on. The method was chosen on the others. Each map
is scored twice: with the removed cells set to 0, and with them filled from another photograph.
Neither is the blurred copy that our own map is measured from.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from captum.attr import IntegratedGradients
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import Tensor, nn

import knowmat as km
from benchmarks.libragrad import fullgrad_plus
from benchmarks.models import data_folder
from knowmat.causal.faithfulness import Trial

OURS = "M.heatmap, blurred baseline"
REMOVALS = {"zero": "set to 0", "other": "filled from another photograph"}


@dataclass(frozen=True)
class Classifier:
    """`cam_layer` is the one that pytorch-grad-cam recommends, and `as_image` lays out its output.

    FullGrad+ reads the input of each of `blocks`. `attentions` gives each layer's attention
    weights, where the model has any.
    """

    model: nn.Module
    prepare: Callable[[Image.Image], Tensor]
    blocks: list[nn.Module]
    cam_layer: nn.Module
    as_image: Callable[[Tensor], Tensor] | None = None
    attentions: Callable[[Tensor], list[Tensor]] | None = None


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def resnet50() -> Classifier:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    blocks = [model.conv1, *model.layer1, *model.layer2, *model.layer3, *model.layer4]
    return Classifier(model, lambda image: transform(image)[None], blocks, model.layer4[-1])


def vit() -> Classifier:
    name = "google/vit-base-patch16-224"
    model = transformers.ViTForImageClassification.from_pretrained(
        name, attn_implementation="eager"
    )
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    blocks = [module for module in model.modules() if hasattr(module, "layernorm_before")]
    return Classifier(
        Logits(model),
        lambda image: processor(image, return_tensors="pt")["pixel_values"],
        blocks,
        blocks[-1].layernorm_before,
        as_image=lambda tokens: tokens[:, 1:].mT.unflatten(2, (14, 14)),
        attentions=lambda x: model(x, output_attentions=True).attentions,
    )


MODELS = {"resnet50": resnet50, "vit_b_16": vit}


def grad_cam(classifier: Classifier, x: Tensor, target: int) -> np.ndarray:
    with GradCAM(classifier.model, [classifier.cam_layer], classifier.as_image) as cam:
        return cam(x.clone().requires_grad_(), [ClassifierOutputTarget(target)])


def integrated_gradients(
    model: nn.Module, x: Tensor, target: int, steps: int, bfloat16: bool
) -> Tensor:
    """From the input 0, which is also what the first kind of removal puts in a cell."""
    with torch.autocast("cpu", enabled=bfloat16):
        method = IntegratedGradients(lambda x: model(x).float())
        return method.attribute(x, target=target, n_steps=steps, internal_batch_size=4)


def rollout(attentions: list[Tensor]) -> Tensor:
    """Abnar and Zuidema's: the mean head of each layer and the skip count half each."""
    reach = torch.eye(attentions[0].shape[-1])[0]
    for weights in reversed(attentions):
        reach = (reach + reach @ weights[0].mean(0)) / 2
    return reach[1:].view(14, 14)


@dataclass
class Case:
    """A photograph, the class that the model ranks first, and the photograph to fill cells from."""

    classifier: Classifier
    x: Tensor
    other: Tensor
    seed: int

    @cached_property
    def target(self) -> int:
        return int(self.classifier.model(self.x).argmax())

    def scores(self, heatmap: Tensor | np.ndarray) -> dict[str, float]:
        scores = {}
        for removal, filling in zip(REMOVALS, (0, self.other), strict=True):
            trial = Trial(self.classifier.model, self.x, self.target, (2, 3), filling, self.seed)
            scores[removal] = float(trial.scores(trial.ranks(heatmap)[None]))
        return scores


def methods(options: argparse.Namespace) -> dict[str, tuple[str, Callable]]:
    """By its name in `--methods`: each method's name in the table, and its map of a `Case`."""

    def ours(case: Case, baseline: str | None) -> km.KnowledgeMatrix:
        return km.matrix(case.classifier.model, case.x, "top1", baseline=baseline)

    def libra(case: Case, probability: bool) -> Tensor:
        classifier = case.classifier
        return fullgrad_plus(classifier.model, classifier.blocks, case.x, case.target, probability)

    steps, bfloat16 = options.steps, options.bfloat16
    return {
        "blur": (OURS, lambda c: ours(c, "blur").heatmap()),
        "columns": (
            "Input columns, blurred baseline",
            lambda c: ours(c, "blur").dense()[0, :-1].view(c.x.shape),
        ),
        "plain": ("M.heatmap", lambda c: ours(c, None).heatmap()),
        "libra": ("Libra FullGrad+, of the probability", lambda c: libra(c, True)),
        "libra-logit": ("Libra FullGrad+, of the logit", lambda c: libra(c, False)),
        "gradcam": ("Grad-CAM", lambda c: grad_cam(c.classifier, c.x, c.target)),
        "rollout": ("Attention rollout", lambda c: rollout(c.classifier.attentions(c.x))),
        # A flat map is all ties, which `Trial` breaks at random.
        "random": ("Random", lambda c: torch.zeros(14, 14)),
        "ig": (
            f"Integrated gradients, {steps} steps{', bfloat16' * bfloat16}",
            lambda c: integrated_gradients(c.classifier.model, c.x, c.target, steps, bfloat16),
        ),
    }


class Results:
    """Scores by model, method and photograph. Runs append lines, so several can share a file."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self.scores: dict[str, dict[str, dict[str, dict[str, float]]]] = {}
        self.read()

    def read(self) -> None:
        if self.file and self.file.exists():
            for row in map(json.loads, self.file.read_text().splitlines()):
                self.of(row["model"], row["method"])[row["photograph"]] = row["scores"]

    def of(self, model: str, method: str) -> dict[str, dict[str, float]]:
        return self.scores.setdefault(model, {}).setdefault(method, {})

    def add(self, model: str, method: str, photograph: str, scores: dict[str, float]) -> None:
        self.of(model, method)[photograph] = scores
        if self.file:
            row = {"model": model, "method": method, "photograph": photograph, "scores": scores}
            with self.file.open("a") as file:
                file.write(json.dumps(row) + "\n")


def score_model(
    name: str, chosen: list[tuple[str, Callable]], half: list[Path], count: int, results: Results
) -> None:
    """Add the scores that `results` lacks on the first `count` photographs of `half`."""
    classifier = MODELS[name]()
    classifier.model.eval().requires_grad_(False)

    @cache
    def case(index: int) -> Case:
        # The files are sorted by class, so one that is half the list away shows something else.
        files = half[index], half[(index + len(half) // 2) % len(half)]
        x, other = (classifier.prepare(Image.open(file).convert("RGB")) for file in files)
        return Case(classifier, x, other, seed=index)

    for method, draw in chosen:
        if method == "Attention rollout" and not classifier.attentions:
            continue
        for index, file in enumerate(half[:count]):
            if file.name not in results.of(name, method):
                results.add(name, method, file.name, case(index).scores(draw(case(index))))
        print(f"{name}: {method} is scored", file=sys.stderr, flush=True)


def with_interval(values: list[float]) -> str:
    if len(values) < 2:
        return ""
    mean = km.stats.bootstrap(np.mean, np.array(values))
    return f"{mean.value:.3f} [{mean.low:.3f}, {mean.high:.3f}]"


def print_table(name: str, by_method: dict[str, dict], photographs: list[str]) -> None:
    """Our lead is paired: it is taken over the photographs that both methods have."""
    print(f"\n{name}, with 95% bootstrap intervals. Our lead is that of {OURS}.\n")
    heads = "".join(f" Cells {words} | Our lead |" for words in REMOVALS.values())
    print(f"| Map | Photographs |{heads}\n|---|---|{'---|---|' * len(REMOVALS)}")
    ours = by_method.get(OURS, {})
    for method in sorted(by_method, key=lambda method: method != OURS):
        scores = by_method[method]
        done = [photograph for photograph in photographs if photograph in scores]
        both = [photograph for photograph in done if photograph in ours and method != OURS]
        cells = [method, str(len(done))]
        for removal in REMOVALS:
            lead = with_interval([ours[p][removal] - scores[p][removal] for p in both])
            cells.append(with_interval([scores[p][removal] for p in done]))
            cells.append(f"{lead} on {len(both)}" if lead and both != done else lead)
        if done:
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--photographs", type=int, default=100)
    parser.add_argument("--choosing", action="store_true", help="take the other photographs")
    parser.add_argument("--steps", type=int, default=16, help="of integrated gradients")
    parser.add_argument("--bfloat16", action="store_true", help="for integrated gradients only")
    parser.add_argument("--json", type=Path, help="a file of scores, one a line, to resume from")
    names = list(methods(parser.parse_args([])))
    parser.add_argument(
        "--methods", nargs="*", choices=names, default=names, help="with none, only print the file"
    )
    options = parser.parse_args()
    half = sorted((data_folder() / "imagenet200").glob("*/*.JPEG"))[not options.choosing :: 2]
    if not set(options.models) <= set(MODELS):
        parser.error(f"the models are {', '.join(MODELS)}")
    if not 2 <= options.photographs <= len(half):
        parser.error(f"--photographs is from 2 to {len(half)}")
    results = Results(options.json)
    if chosen := [methods(options)[name] for name in options.methods]:
        for name in options.models or MODELS:
            score_model(name, chosen, half, options.photographs, results)
    results.read()
    for name, by_method in results.scores.items():
        print_table(name, by_method, [file.name for file in half])


if __name__ == "__main__":
    main()
