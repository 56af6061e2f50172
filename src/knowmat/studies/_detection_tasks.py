"""The stages of the detection study: training, attacks and scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from knowmat import detect
from knowmat.analysis.detector_data import classes
from knowmat.analysis.gaussians import Gaussians, class_gaussians
from knowmat.attacks import run
from knowmat.core.hashing import digest_tensors
from knowmat.core.progress import Progress
from knowmat.models import LoadedModel
from knowmat.models.pixels import Attack, pixel_model
from knowmat.models.preprocessing import Preprocessing
from knowmat.models.source import Source
from knowmat.models.weights import fingerprint
from knowmat.studies import _alexnet
from knowmat.studies._adaptive import Adaptive
from knowmat.studies._attack_list import attack_model
from knowmat.studies._detection_images import POOLED, Images, logits_on_cpu
from knowmat.studies._detection_results import Successes
from knowmat.studies._entry_count import entry_scores
from knowmat.studies._study import Study

SMALL_IMAGES = Preprocessing((32, 32), (32, 32), channels=3)

_CHUNK = 100


def trained(study: Study, clean: Images, recipe: Mapping[str, int]) -> Source:
    work = partial(_train, dict(recipe), study.seed, study.run_options.progress)
    name = f"AlexNet {digest_tensors(clean.x, clean.labels)}"
    found = study.map("train", work, {name: clean}, lambda device: device)
    study.wait()
    with torch.device("meta"):
        network = _alexnet.alexnet(int(clean.labels.max()) + 1, recipe["width"], recipe["hidden"])
    (state,) = found.values()
    network.load_state_dict(state, assign=True)
    network.requires_grad_(False)
    model = LoadedModel("AlexNet", network, SMALL_IMAGES, fingerprint=fingerprint(network))
    return Source(model.name, model)


def _train(
    recipe: dict[str, int], seed: int, progress: bool, device: torch.device | None, clean: Images
) -> dict[str, Tensor]:
    x, labels = clean.x.float().to(device), clean.labels.to(device)
    with Progress("epochs", recipe["epochs"], progress) as bar:
        network = _alexnet.train(x, labels, **recipe, seed=seed, on_epoch=bar.advance)
    return dict(network.state_dict())


def _data_key(source: Source, *tensors: Tensor) -> str:
    """Part of the name of a task that gets tensors in place of samples. It must never change."""
    return digest_tensors(*tensors) + source.load().fingerprint[:8]


def adaptively_attacked(
    study: Study, source: Source, fit: Images, held: Images, steps: int
) -> Successes | None:
    """The successes of the attack that knows the germ detector. None if its tasks failed."""
    key = _data_key(source, fit.x, fit.labels)
    found = study.map("germ detector", _germ_gaussians, {key: replace(fit, names=[])}, source.load)
    study.wait()
    name = f"{steps} steps against {key}"
    chosen: dict[str, Attack] = {name: Adaptive(found[key], steps)}
    return attacked(study, source, "adaptive attack", held, chosen, clamp=False).get(name)


def _germ_gaussians(model: LoadedModel, fit: Images) -> Gaussians:
    rows = detect.represent(model.module, model.to_device(fit.x), "germ").cpu().double().numpy()
    return class_gaussians(rows, classes(fit.labels, len(rows)))


def attacked(
    study: Study, source: Source, stage: str, held: Images, chosen: dict[str, Attack], clamp: bool
) -> dict[str, Successes]:
    """Each attack's successes on `held`."""
    tasks, places = {}, {}
    for first in range(0, len(held.x), _CHUNK):
        chunk = held.take(range(first, min(first + _CHUNK, len(held.x))))
        key = _data_key(source, chunk.x, chunk.labels)
        for name, attack in chosen.items():
            task = f"{name} from image {first} ({key})"
            tasks[task], places[task] = (attack, chunk, first, study.seed_for(first)), name
    parts: dict[str, list[Successes]] = {}
    for task, found in study.map(stage, partial(_attack, clamp), tasks, source.load).items():
        parts.setdefault(places[task], []).append(found)
    study.wait()
    return {
        name: {key: torch.cat([part[key] for part in parts[name]]) for key in parts[name][0]}
        for name in chosen
        if name in parts
    }


def _attack(clamp: bool, model: LoadedModel, task: tuple[Attack, Images, int, int]) -> Successes:
    attack, chunk, first, seed = task
    x = model.to_device(chunk.x)
    if clamp:  # As the authors' script: the normalised image, cut to [0, 1], is taken for pixels.
        found = run(attack, model.module, x.clamp(0, 1), chunk.labels, seed=seed, batch_size=_CHUNK)
        std = pixel_model(model.module, x, 0.0, model.preprocessing.std).std
        change = ((found.adversarial - x) * std).flatten(1)
        # The model was right on every clean image, so an error that the clamp causes counts too.
        right = torch.ones_like(found.correct)
        found = replace(found, correct=right, linf=change.abs().amax(1), l2=change.norm(dim=1))
    else:
        found = attack_model(attack, model, x, chunk.labels, seed=seed, batch_size=_CHUNK)
    index = found.success.nonzero()[:, 0]
    kept = {"x": found.adversarial, "linf": found.linf, "l2": found.l2}
    return {"index": first + index} | {key: value[index] for key, value in kept.items()}


def scores(
    study: Study, source: Source, fit: Images, x: Tensor, methods: Sequence[str], rule: str
) -> dict[str, dict[str, np.ndarray]]:
    """`scores[method][detector]` of the images x, for each representation and baseline."""
    key = _data_key(source, fit.x, fit.labels, x)
    names = {f"{method} ({key})": method for method in methods}
    tasks = {name: (kind, replace(fit, names=[]), x, study.seed) for name, kind in names.items()}
    found = study.map("score", partial(_score, rule), tasks, source.load)
    return {names[task]: scores for task, scores in found.items()}


def _score(
    rule: str, model: LoadedModel, task: tuple[str, Images, Tensor, int]
) -> dict[str, np.ndarray]:
    kind, fit, x, seed = task
    if kind == "softmax":
        # The odds against the top class rank inputs as its probability does, and never round to 1.
        ranked = logits_on_cpu(model, x).double().sort(1).values
        return {kind: (ranked[:, :-1].logsumexp(1) - ranked[:, -1]).numpy()}
    if kind == "lee":
        baseline = detect.lee(model.module, model.to_device(fit.x), fit.labels)
        return {kind: baseline.distances(model.to_device(x))}
    if kind == "entry_count":
        predicted = logits_on_cpu(model, x).argmax(1)
        groups = torch.full_like(predicted, POOLED) if POOLED in fit.labels else predicted
        clean = model.to_device(fit.x)
        return entry_scores(model.module, clean, fit.labels, model.to_device(x), groups, rule)

    def features(images: Tensor) -> Tensor:
        return detect.represent(model.module, model.to_device(images), kind, rule=rule)

    detectors = detect.fit(features(fit.x), fit.labels, seed=seed)
    parts = [detectors.score(features(part)) for part in x.split(1024)]
    return {name: np.concatenate([part[name] for part in parts]) for name in detect.DETECTORS}
