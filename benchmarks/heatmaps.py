"""Heat maps beside other tools' on photographs, by the score of `knowmat.faithfulness`.

    python -m benchmarks.heatmaps [MODEL ...] [--photographs N] [--steps N] [--bfloat16]

It takes every second photograph, from the second on. The method was chosen on the others.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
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
from benchmarks.models import data_folder
from knowmat.causal.faithfulness import Trial

OURS = "M.heatmap"


@dataclass(frozen=True)
class Classifier:
    """`cam_layer` is the one that pytorch-grad-cam recommends, and `as_image` lays out its output.

    `attentions` gives each layer's attention weights, where the model has any.
    """

    model: nn.Module
    prepare: Callable[[Image.Image], Tensor]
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
    return Classifier(model, lambda image: transform(image)[None], model.layer4[-1])


def vit() -> Classifier:
    name = "google/vit-base-patch16-224"
    model = transformers.ViTForImageClassification.from_pretrained(
        name, attn_implementation="eager"
    )
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    norms = [module for name, module in model.named_modules() if name.endswith("layernorm_before")]
    return Classifier(
        Logits(model),
        lambda image: processor(image, return_tensors="pt")["pixel_values"],
        norms[-1],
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
    """From the input 0, which is also what the score puts in a removed cell."""
    with torch.autocast("cpu", enabled=bfloat16):
        method = IntegratedGradients(lambda x: model(x).float())
        return method.attribute(x, target=target, n_steps=steps, internal_batch_size=4)


def rollout(attentions: list[Tensor]) -> Tensor:
    """Abnar and Zuidema's: the mean head of each layer and the skip count half each."""
    reach = torch.eye(attentions[0].shape[-1])[0]
    for weights in reversed(attentions):
        reach = (reach + reach @ weights[0].mean(0)) / 2
    return reach[1:].view(14, 14)


def scores_at(
    classifier: Classifier, x: Tensor, seed: int, steps: int, bfloat16: bool
) -> dict[str, float]:
    """Each method's score for the class that the model ranks first."""
    M = km.matrix(classifier.model, x, "top1")
    target = M.classes[0]
    maps = {
        OURS: M.heatmap(),
        "Grad-CAM": grad_cam(classifier, x, target),
        "Integrated gradients": integrated_gradients(classifier.model, x, target, steps, bfloat16),
        "Input columns": M.dense()[0, :-1].view(x.shape),
    }
    if classifier.attentions:
        maps["Attention rollout"] = rollout(classifier.attentions(x))
    trial = Trial(classifier.model, x, target, axes=(2, 3), seed=seed)
    ranks = torch.stack([*map(trial.ranks, maps.values()), trial.random_ranks])
    return dict(zip([*maps, "Random"], trial.scores(ranks).tolist(), strict=True))


def with_interval(values: np.ndarray) -> str:
    mean = km.stats.bootstrap(np.mean, values)
    return f"{mean.value:.3f} [{mean.low:.3f}, {mean.high:.3f}]"


def print_table(name: str, rows: list[dict[str, float]]) -> None:
    scores = {method: np.array([row[method] for row in rows]) for method in rows[0]}
    print(f"\n{name}, {len(rows)} photographs, with 95% bootstrap intervals\n")
    print(f"| Map | Score | {OURS} less this |\n|---|---|---|")
    for method, values in scores.items():
        lead = "" if method == OURS else with_interval(scores[OURS] - values)
        print(f"| {method} | {with_interval(values)} | {lead} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--photographs", type=int, default=100)
    parser.add_argument("--steps", type=int, default=16, help="of integrated gradients")
    parser.add_argument("--bfloat16", action="store_true", help="for integrated gradients only")
    parser.add_argument("--json", type=Path, help="a file for each photograph's scores")
    options = parser.parse_args()
    files = sorted((data_folder() / "imagenet200").glob("*/*.JPEG"))[1::2]
    if not set(options.models) <= set(MODELS):
        parser.error(f"the models are {', '.join(MODELS)}")
    if not 2 <= options.photographs <= len(files):
        parser.error(f"--photographs is from 2 to {len(files)}")
    results: dict[str, list[dict[str, float]]] = {}
    for name in options.models or MODELS:
        classifier, results[name] = MODELS[name](), []
        classifier.model.eval().requires_grad_(False)
        for seed, file in enumerate(files[: options.photographs]):
            x = classifier.prepare(Image.open(file).convert("RGB"))
            results[name].append(scores_at(classifier, x, seed, options.steps, options.bfloat16))
            if options.json:
                options.json.write_text(json.dumps(results))
        print_table(name, results[name])


if __name__ == "__main__":
    main()
