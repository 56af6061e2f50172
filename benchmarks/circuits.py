"""Circuits beside edge attribution patching: `python -m benchmarks.circuits [PART]...`.

`timed` scores GPT-2's edges on the first 200 pairs of prompts/ioi.csv, each method in a process of
its own. EAP and EAP-IG run on a GPT-2 that is written out by hand, as their libraries' is. The
floor is only the passes that EAP-IG needs, on the unchanged model.
`quality` tests the same scores by real runs on the last 60 pairs.
`others` compares the largest edges with random ones, on held-out pairs, for four other models.
"""

import functools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path

import pandas as pd
import psutil
import torch
import transformers

import knowmat as km
from benchmarks import models
from benchmarks.measure import measure, run_parts
from knowmat.causal.circuits.curve import SHARES
from knowmat.core.baseline import blurred
from tests.causal.gpt2_by_hand import ByHand

SCORED, HELD_OUT, BATCH = slice(200), slice(-60, None), 12
METHODS = ["knowmat", "eap-ig", "eap", "floor"]
FOLDER = Path(tempfile.gettempdir()) / "knowmat-circuits"


def language_model(name: str, kind=transformers.AutoModelForCausalLM):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = kind.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def prompts(tokenizer, rows: slice, start: str = "", end: str = "") -> dict[str, list]:
    """The arguments of `circuit`, for those pairs whose names are one token each."""
    found = []
    for row in pd.read_csv(models.data_folder() / "prompts" / "ioi.csv")[rows].itertuples():
        texts = [
            tokenizer(start + t + end, return_tensors="pt").input_ids
            for t in (row.clean, row.corrupt)
        ]
        answers = tokenizer.encode(row.target + row.against, add_special_tokens=False)
        if len(answers) == 2 and texts[0].shape == texts[1].shape:
            found.append((*texts, *answers))
    return dict(
        zip(
            ("clean", "corrupt", "target", "against"),
            map(list, zip(*found, strict=True)),
            strict=True,
        )
    )


def batches_of(pairs: dict[str, list]) -> list[tuple[torch.Tensor, ...]]:
    rows = sorted(zip(*pairs.values(), strict=True), key=lambda row: row[0].numel())
    groups = [list(group) for _, group in groupby(rows, lambda row: row[0].numel())]
    parts = (
        zip(*group[n : n + BATCH], strict=True)
        for group in groups
        for n in range(0, len(group), BATCH)
    )
    return [(torch.cat(a), torch.cat(b), torch.tensor(answers).T) for a, b, *answers in parts]


def passes_alone(lm, batches) -> None:
    for clean, _, answers in batches:
        x = lm.get_input_embeddings()(clean)
        for step in range(7):
            x = x.detach().requires_grad_(step > 1)
            logits = lm(inputs_embeds=x, logits_to_keep=1, use_cache=False).logits[:, -1]
            if step > 1:
                torch.autograd.grad(logits.gather(1, answers).sum(), x)


def scored(method: str) -> tuple[float, float]:
    """Seconds, and the whole process's peak in bytes. The edges go to `FOLDER`."""
    torch.set_num_threads(2)
    lm, tokenizer = language_model(models.LANGUAGE["gpt2"])
    pairs, found = prompts(tokenizer, SCORED, tokenizer.bos_token), []

    def work(pairs=pairs):
        if method == "knowmat":
            found.append(km.circuit(lm, **pairs, progress=False).edges)
        elif method == "floor":
            passes_alone(lm, batches_of(pairs))
        else:
            found.append(ByHand(lm).edges(batches_of(pairs), method))

    work({name: column[:1] for name, column in pairs.items()})  # Reads the weights and the code.
    before, reading = psutil.Process().memory_info().rss, measure(work, lm.device)
    FOLDER.mkdir(exist_ok=True)
    if found:
        found[-1].to_csv(FOLDER / f"{method}.csv")
    return reading.seconds, before + reading.peak


def timed() -> None:
    print(f"{'GPT-2, 200 pairs':18}{'seconds':>9}{'ratio':>8}{'peak GB':>9}")
    ours = None
    for method in METHODS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak = process.submit(scored, method).result()
        ours = ours or seconds
        print(f"{method:18}{seconds:9.1f}{seconds / ours:7.2f}×{peak / 1e9:9.2f}", flush=True)


def quality() -> None:
    if not all((FOLDER / f"{method}.csv").exists() for method in METHODS[:-1]):
        raise SystemExit("This tests the scores that the part `timed` leaves. Run that first.")
    lm, tokenizer = language_model(models.LANGUAGE["gpt2"])
    C = km.circuit(lm, **prompts(tokenizer, slice(1), tokenizer.bos_token), progress=False)
    print(
        f"{'share of edges':14}"
        + "".join(f"{share:7.1%}" for share in SHARES)
        + f"{'CMD':>8}{'out of input':>14}"
    )
    for method in METHODS[:-1]:
        C.edges = pd.read_csv(FOLDER / f"{method}.csv", keep_default_na=False)
        curve = C.faithfulness(**prompts(tokenizer, HELD_OUT, tokenizer.bos_token))
        kept = "".join(f"{curve.kept[len(C.largest(float(share)))]:7.2f}" for share in SHARES)
        total = C.edges["effect"][C.edges["sender"] == "input"].sum()
        print(f"{method:14}{kept}{curve.cmd:8.3f}{total:14.2f}", flush=True)


def _of_texts(name: str, kind, end: str = "", at: int = -1):
    model, tokenizer = language_model(name, kind)
    return model, *(
        prompts(tokenizer, rows, end=end) | {"at": at} for rows in (slice(30), slice(-10, None))
    )


def _of_photographs(model, transform=None):
    """Each against its blurred copy, for the class that the model gives it."""
    images = models.photographs(12, transform)
    return model, *(
        {"clean": own, "corrupt": list(map(blurred, own))} for own in (images[:8], images[8:])
    )


def _vit():
    name = "google/vit-base-patch16-224"
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return _of_photographs(
        model, lambda image: processor(image, return_tensors="pt").pixel_values[0]
    )


OTHERS = {
    "SmolLM2": functools.partial(
        _of_texts, models.LANGUAGE["smollm2"], transformers.AutoModelForCausalLM
    ),
    "BERT": functools.partial(
        _of_texts, "google-bert/bert-base-cased", transformers.AutoModelForMaskedLM, " [MASK].", -3
    ),
    "ViT-B/16": _vit,
    "ResNet-18": lambda: _of_photographs(models.load("resnet18", 1)[0]),
}


def others() -> None:
    print("The effect that the largest edges keep, and that as many random ones do.")
    for name, load in OTHERS.items():
        model, pairs, held_out = load()
        start = time.perf_counter()
        C = km.circuit(model, **pairs, progress=False)
        seconds, shares = (
            time.perf_counter() - start,
            (0.2, 0.5) if len(C.edges) < 100 else (0.02, 0.1),
        )
        drawn = [C.edges.sample(len(C.largest(share)), random_state=0) for share in shares]
        kept = C.faithfulness([*shares, *drawn], **held_out)
        tests = (
            f"{share:.0%}: {kept[n]:.2f} against {kept[n + 2]:.2f}"
            for n, share in enumerate(shares)
        )
        print(
            f"{name}: {C!r} in {seconds:.0f} s, sums within {C.residual:.0e}; {', '.join(tests)}",
            flush=True,
        )


if __name__ == "__main__":
    run_parts(timed, quality, others)
