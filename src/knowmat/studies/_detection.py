"""The detection study: which representation best tells attacked images from clean ones?"""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from knowmat import detect
from knowmat.attacks import NAMES
from knowmat.attacks._base import Attack
from knowmat.attacks._pixels import require_eval
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput, KnowmatError, TooLarge
from knowmat.core.hashing import digest_tensors
from knowmat.core.memory import free_memory, readable
from knowmat.core.progress import Progress
from knowmat.core.sample import Sample, class_index
from knowmat.detect._data import digests, require_sklearn
from knowmat.detect._lee import FEWEST
from knowmat.inputs import Inputs
from knowmat.models import LoadedModel
from knowmat.models.preprocessing import Preprocessing
from knowmat.models.weights import fingerprint
from knowmat.runs.labels import own_labels
from knowmat.runs.source import Source
from knowmat.studies import _alexnet
from knowmat.studies._attack_list import Attacks, attack_model, choose_attacks, describe
from knowmat.studies._detection_results import BASELINES, LEAD, blocks, evaluate
from knowmat.studies._keys import data_key
from knowmat.studies._models import logits
from knowmat.studies._result import Result
from knowmat.studies._study import Options, Study, opened

# The paper runs every attack at torchattacks' defaults; these are where ours differ from them.
_BUDGETS: dict[str, dict[str, Any]] = {
    "apgd": {"steps": 10, "loss": "ce"},
    "deepfool": {"steps": 50},
}
_DEFAULT = {"count": 500, "epochs": 15, "width": 32, "hidden": 512}
_PAPER = {"count": 10_000, "epochs": 60, "width": 64, "hidden": 4096}
_SMALL_IMAGES = Preprocessing((32, 32), (32, 32), channels=3)
_PER_CLASS = 500
_CHUNK = 100


@dataclass(frozen=True)
class _Images:
    names: list[str]
    x: Tensor
    labels: Tensor

    def take(self, index: Sequence[int]) -> "_Images":
        index = list(index)
        return _Images([self.names[i] for i in index], self.x[index], self.labels[index])


def detection(
    models: Any = None,
    inputs: Any = None,
    *,
    train: Any = None,
    attacks: Attacks | None = None,
    representations: Sequence[str] | None = None,
    epochs: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """Six detectors on each representation, and two baselines, against each attack.

    Args:
        models: one classifier, or None to train an AlexNet on `train`, at 32 × 32.
        inputs: held-out images. `count` of them are attacked; half of those tune, half score.
        train: the images that detectors are fitted on; by default, the rest of `inputs`.
        attacks: names such as "pgd:steps=5", callables, or a dict that names them.
        representations: some of "penultimate", "activations" and "matrix".
        epochs: of training, where no model is given.
    """
    require_sklearn()
    trains = models is None
    everything = opened(inputs, options)
    stand_in = nn.Identity() if trains else models
    study = Study(
        "detection", stand_in, everything, options, default=_DEFAULT, paper=_PAPER, trains=trains
    )
    _check(study, trains, epochs, options)
    chosen = choose_attacks(_installed_attacks() if attacks is None else attacks, _BUDGETS)
    kinds = _representations(representations)
    pool = _training_samples(study, everything, train, options)
    reader = LoadedModel("AlexNet", stand_in, _SMALL_IMAGES) if trains else study.sources[0].load()
    pool = pool if trains else list(own_labels(reader, pool))
    clean, held = _read(study, reader, pool, trains), _read(study, reader, study.samples, trains)
    held, repeats = _unseen(held, clean)
    settings: dict[str, Any] = {
        "attacks": {name: describe(attack) for name, attack in chosen.items()},
        "representations": kinds,
    }
    if trains:
        study.sources = []
        settings["alexnet"] = {key: study.choose(key, None) for key in ("width", "hidden")}
        settings["alexnet"]["epochs"] = whole(study.choose("epochs", epochs), "epochs", 1)
    with study.running(settings):
        source = _trained(study, clean, settings["alexnet"]) if trains else study.sources[0]
        fit = _per_class(clean, study.seed)
        _refuse_if_large(source.load(), fit, kinds)
        right = _logits(source.load(), held.x).argmax(1) == held.labels
        if right.sum() < 4 * FEWEST:
            raise InvalidInput(
                f"The model classifies {int(right.sum())} of {len(right)} inputs correctly, and "
                f"the study needs {4 * FEWEST}. Give more inputs, and check their labels, "
                "--mean and --std."
            )
        held = held.take(right.nonzero()[:, 0].tolist())
        attacked = _attacked(study, source, held, chosen)
        scores = _scores(study, source, fit, held, attacked, kinds)
    data = {"trained_on": len(clean.x) if trains else None, "fitted_on": len(fit.x)}
    data |= {"repeats_dropped": repeats, "held_out": len(right), "correct": len(held.x)}
    rows, summary = evaluate(held.names, attacked, scores, study.seed)
    summary = {"data": data} | summary
    return study.finish(LEAD, rows, summary, blocks(summary))


def _check(study: Study, trains: bool, epochs: int | None, options: Mapping[str, Any]) -> None:
    if len(study.sources) > 1:
        raise InvalidInput("detection takes one model. Run it once for each.")
    if not trains and epochs is not None:
        raise InvalidInput("epochs is for the network that the study trains. Drop it or the model.")
    for key in ("size", "mean", "std"):
        if trains and options.get(key) is not None:
            raise InvalidInput(f"{key} describes a model's input. Name the model, or drop {key}.")


def _training_samples(study: Study, inputs: Inputs, train: Any, options: Options) -> list[Sample]:
    if train is not None:
        return list(opened(train, options))
    used = {sample.name for sample in study.samples}
    if len(used) == len(inputs):
        raise InvalidInput(
            f"All {len(inputs):,} inputs would be attacked, which leaves none to fit on. Give "
            "other images with --train, or attack fewer with --count."
        )
    return [sample for sample in inputs if sample.name not in used]


def _installed_attacks() -> Sequence[str]:
    if find_spec("torchattacks") is not None:
        return NAMES
    warnings.warn(
        "Running six attacks of the paper's sixteen. For the others, run "
        "`pip install --no-deps torchattacks`.",
        stacklevel=3,
    )
    return NAMES[:6]


def _representations(given: Sequence[str] | None) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or detect.REPRESENTATIONS)
    if not set(names) <= set(detect.REPRESENTATIONS):
        known = ", ".join(detect.REPRESENTATIONS)
        raise InvalidInput(f"Choose representations among {known}, not {names}.")
    return [name for name in detect.REPRESENTATIONS if name in names]


def _read(
    study: Study, model: LoadedModel, samples: Sequence[Sample], need_labels: bool
) -> _Images:
    """The samples as the model takes them. One with no label gets the model's prediction."""
    names: list[str] = []
    rows: list[Tensor] = []
    labels: list[Any] = []
    for sample in samples:
        try:
            prepared = model.prepare(sample)
        except KnowmatError as error:
            study.failed[f"read: {sample.name}"] = str(error)
            continue
        x, label = prepared.x, class_index(prepared.provenance.get("label"))
        if need_labels and (label is None or x.shape[1:] != (3, 32, 32)):
            raise InvalidInput(
                f"Training needs labelled images, and {sample.name} is not one. Use an .npz with "
                "images and labels, or folders named 0, 1, 2, ...; or give a trained model."
            )
        if rows and x.shape != rows[0].shape:
            raise InvalidInput(f"{sample.name} and {names[0]} differ in shape. Pass --size.")
        if not rows:
            _require_memory(2 * len(samples) * x.nbytes, f"{len(samples):,} inputs", "Give fewer.")
            require_eval(model.module, x)
        names.append(sample.name)
        rows.append(x.cpu())
        labels.append(int(_logits(model, x).argmax()) if label is None else label)
    if not rows:
        raise InvalidInput(f"None of these inputs can be read. {study.failed.popitem()[1]}")
    return _Images(names, torch.cat(rows), torch.tensor(labels))


def _unseen(held: _Images, clean: _Images) -> tuple[_Images, int]:
    """`held` less the images that repeat a training image or each other, and how many those are."""
    seen, kept = set(digests(clean.x)), []
    for i, digest in enumerate(digests(held.x)):
        if digest not in seen:
            seen.add(digest)
            kept.append(i)
    if not kept:
        raise InvalidInput("Every input is also a training image. Give held-out images as inputs.")
    return held.take(kept), len(held.x) - len(kept)


def _per_class(clean: _Images, seed: int) -> _Images:
    labels = clean.labels.tolist()
    sizes, taken, kept = Counter(labels), Counter[int](), []
    for i in np.random.default_rng(seed).permutation(len(labels)).tolist():
        taken[labels[i]] += 1
        if taken[labels[i]] <= _PER_CLASS and sizes[labels[i]] >= 3:
            kept.append(i)
    if len(kept) <= 10:
        raise InvalidInput(
            f"Only {len(kept)} training images are in classes of 3 or more, and the detectors "
            "need more than 10. Give more with --train."
        )
    return clean.take(sorted(kept))


def _refuse_if_large(model: LoadedModel, fit: _Images, kinds: Sequence[str]) -> None:
    if "matrix" in kinds:
        size = 4 * len(fit.x) * _logits(model, fit.x[:1]).numel() * (fit.x[0].numel() + 1)
        way_out = "Fit on fewer images, or choose --representation penultimate."
        _require_memory(size, f"The matrices of {len(fit.x):,} images", way_out)


def _require_memory(size: int, what: str, way_out: str) -> None:
    if size > (free := free_memory(torch.device("cpu"))):
        raise TooLarge(f"{what} need {readable(size)}, and {readable(free)} is free. {way_out}")


def _logits(model: LoadedModel, x: Tensor) -> Tensor:
    return torch.cat([logits(model.module, model.to_device(part)).cpu() for part in x.split(64)])


def _trained(study: Study, clean: _Images, recipe: Mapping[str, int]) -> Source:
    work = partial(_train, dict(recipe), study.seed, study.run_options.progress)
    name = f"AlexNet {digest_tensors(clean.x, clean.labels)}"
    found = study.map("train", work, {name: clean}, lambda device: device)
    study.wait()
    with torch.device("meta"):
        network = _alexnet.alexnet(int(clean.labels.max()) + 1, recipe["width"], recipe["hidden"])
    (state,) = found.values()
    network.load_state_dict(state, assign=True)
    network.requires_grad_(False)
    model = LoadedModel("AlexNet", network, _SMALL_IMAGES, fingerprint=fingerprint(network))
    return Source(model.name, model)


def _train(
    recipe: dict[str, int], seed: int, progress: bool, device: torch.device | None, clean: _Images
) -> dict[str, Tensor]:
    x, labels = clean.x.float().to(device), clean.labels.to(device)
    with Progress("epochs", recipe["epochs"], progress) as bar:
        network = _alexnet.train(x, labels, **recipe, seed=seed, on_epoch=bar.advance)
    return dict(network.state_dict())


def _attacked(
    study: Study, source: Source, held: _Images, chosen: Mapping[str, Attack]
) -> dict[str, dict[str, Tensor]]:
    """For each attack, its successes: their `index` in `held`, `x`, `linf` and `l2`."""
    tasks, places = {}, {}
    for first in range(0, len(held.x), _CHUNK):
        chunk = held.take(range(first, min(first + _CHUNK, len(held.x))))
        key = data_key(source.load(), chunk.x, chunk.labels)
        for name, attack in chosen.items():
            task = f"{name} from image {first} ({key})"
            tasks[task], places[task] = (attack, chunk, first, study.seed_for(first)), name
    parts: dict[str, list[dict[str, Tensor]]] = {}
    for task, found in study.map("attack", _attack, tasks, source.load).items():
        parts.setdefault(places[task], []).append(found)
    study.wait()
    return {
        name: {key: torch.cat([part[key] for part in parts[name]]) for key in parts[name][0]}
        for name in chosen
        if name in parts
    }


def _attack(model: LoadedModel, task: tuple[Attack, _Images, int, int]) -> dict[str, Tensor]:
    attack, chunk, first, seed = task
    x = model.to_device(chunk.x)
    found = attack_model(attack, model, x, chunk.labels, seed=seed, batch_size=_CHUNK)
    index = found.success.nonzero()[:, 0]
    kept = {"x": found.adversarial, "linf": found.linf, "l2": found.l2}
    return {"index": first + index} | {key: value[index] for key, value in kept.items()}


def _scores(
    study: Study,
    source: Source,
    fit: _Images,
    held: _Images,
    attacked: Mapping[str, Mapping[str, Tensor]],
    kinds: Sequence[str],
) -> dict[str, dict[str, np.ndarray]]:
    """For each representation and baseline, its scores of the clean images, then each attack's."""
    x = torch.cat([held.x, *(found["x"] for found in attacked.values())])
    key = data_key(source.load(), fit.x, fit.labels, x)
    names = {f"{kind} ({key})": kind for kind in (*kinds, *BASELINES)}
    tasks = {name: (kind, replace(fit, names=[]), x, study.seed) for name, kind in names.items()}
    found = study.map("score", _score, tasks, source.load)
    return {names[task]: scores for task, scores in found.items()}


def _score(model: LoadedModel, task: tuple[str, _Images, Tensor, int]) -> dict[str, np.ndarray]:
    kind, fit, x, seed = task
    if kind == "softmax":
        # The odds against the top class rank inputs as its probability does, and never round to 1.
        ranked = _logits(model, x).double().sort(1).values
        return {kind: (ranked[:, :-1].logsumexp(1) - ranked[:, -1]).numpy()}
    if kind == "lee":
        baseline = detect.lee(model.module, model.to_device(fit.x), fit.labels)
        return {kind: baseline.distances(model.to_device(x))}

    def features(images: Tensor) -> Tensor:
        return detect.represent(model.module, model.to_device(images), kind)

    detectors = detect.fit(features(fit.x), fit.labels, seed=seed)
    parts = [detectors.score(features(part)) for part in x.split(1024)]
    return {name: np.concatenate([part[name] for part in parts]) for name in detect.DETECTORS}
