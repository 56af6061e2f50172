"""The jobs whose results are kept in format-1/, each a function of the working directory.

Release 9b41b7b wrote those files, with `python -m tests.promises.jobs FOLDER`. They are never
written again. A new format gets a folder of its own.
"""

import os
import pickle
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import knowmat as km

MODELS = '''import torch
from torch import nn


def filled(model):
    """Weights that are the same on every machine."""
    with torch.no_grad():
        for number, tensor in enumerate(model.parameters()):
            steps = torch.arange(tensor.numel()) ** 2 * 7 + 5 * number
            tensor.copy_(((steps % 23 - 10) / 16).view(tensor.shape))
    return model.eval()


def cnn():
    layers = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten()
    return filled(nn.Sequential(*layers, nn.Linear(12, 6), nn.ReLU(), nn.Linear(6, 3)))


def mlp():
    return filled(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)))
'''
CNN = "models.py:cnn"
IMAGES = {"size": 4, "mean": 0.5, "std": 0.25}
TEXTS = ["a fine film", "fine films", "a film"]


def build(name):
    return runpy.run_path("models.py")[name]()


def pictures(count):
    return [f"pictures/{number}.png" for number in range(count)]


def _function():
    model = build("cnn")
    return lambda x: model(x)


def _store(model, inputs, **options):
    """A job that stores the first `count` of three inputs."""

    def job(out, count):
        own = model() if callable(model) else model
        given = (
            {"inputs": (), "text": TEXTS[:count]} if inputs is None else {"inputs": inputs(count)}
        )
        return km.compute(own, out=out, progress=False, **given, **options)

    return job


def _tables(count):
    return [f"tables/{number}.csv" for number in range(count)]


STORES = {
    "plain": _store(CNN, pictures, **IMAGES),
    "half": _store(CNN, pictures, half=True, classes="top2", rule="tangent"),
    "grouped": _store(CNN, pictures, group="patch", patch=2),
    "table": _store("models.py:mlp", _tables),
    "text": _store("hf:text-model", None),
    "hub-image": _store("hf:image-model", pictures),
    "exported": _store("cnn.pt2", pictures),
    "module": _store(partial(build, "cnn"), pictures, classes=[2, 0]),
    "function": _store(_function, pictures),
}


def _study(name, models, inputs, **options):
    return lambda out: getattr(km.studies, name)(
        models, inputs, out=out, progress=False, **IMAGES, **options
    )


STUDIES = {
    "invariance": _study("invariance", CNN, pictures(2), draws=1, attack="fgsm"),
    "architectures": _study("architectures", [CNN, CNN], pictures(2)),
    "counterfactual": _study("counterfactual", CNN, pictures(1), targets="runner-up"),
    "coherence": _study("coherence", CNN, pictures(2), attacks=["fgsm"], pairs="pairs"),
    "mechanism": _study("mechanism", CNN, pictures(2), attacks=["fgsm"], pairs="pairs"),
    "detection": _study(
        "detection",
        CNN,
        "held-out.npy",
        train="train.npy",
        layout="NHWC",
        attacks=["fgsm:eps=0.5"],
        representations=["penultimate"],
    ),
}
SYMMETRIES = ("teleport", "deepen", "permute")


def _write_inputs():
    import transformers

    random = np.random.default_rng(0)
    Path("models.py").write_text(MODELS)
    for folder in ("pictures", "tables", "text-model"):
        Path(folder).mkdir()
    for number in range(3):
        Image.fromarray(random.integers(0, 256, (4, 4, 3), "uint8")).save(pictures(3)[number])
        Path(_tables(3)[number]).write_text(f"age,dose,weight,label\n{number + 1},-0.5,2,1\n")
    np.save("train.npy", random.integers(0, 256, (60, 4, 4, 3), "uint8"))
    np.save("held-out.npy", random.integers(0, 256, (40, 4, 4, 3), "uint8"))
    program = torch.export.export(build("cnn"), (torch.zeros(1, 3, 4, 4),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the writer's own paths.
    torch.export.save(program, "cnn.pt2")

    filled = runpy.run_path("models.py")["filled"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "film", "##s"]
    Path("text-model/vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizer.from_pretrained("text-model").save_pretrained("text-model")
    text = transformers.GPT2Config(
        vocab_size=9, n_positions=8, n_embd=4, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=3
    )
    filled(transformers.GPT2LMHeadModel(text)).save_pretrained("text-model")
    image = transformers.ResNetConfig(embedding_size=2, hidden_sizes=[4], depths=[1], num_labels=3)
    filled(transformers.ResNetForImageClassification(image)).save_pretrained("image-model")
    transformers.ViTImageProcessor(size={"height": 4, "width": 4}).save_pretrained("image-model")


def _write_results():
    expected = {}
    for name, job in STORES.items():
        store = job(f"stores/{name}", 2)
        expected |= {f"{name} {key}": matrix.dense().numpy() for key, matrix in store.items()}
    np.savez("expected.npz", **expected)
    for name, job in STUDIES.items():
        job(f"studies/{name}")
        Path(f"studies/{name}/report.html").unlink()  # Large, and never read back.
    x = torch.linspace(-1, 1, 48).view(1, 3, 4, 4)
    twins = {name: getattr(km.symmetry, name)(build("cnn"), x) for name in SYMMETRIES}
    twins["fold"] = km.symmetry.fold(twins["deepen"], x)
    Path("symmetries.pickle").write_bytes(pickle.dumps(twins))


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    _write_inputs()
    _write_results()
