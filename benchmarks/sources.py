"""Which sentence did an answer use? `python -m benchmarks.sources [--passages N ...]`.

SmolLM2-135M-Instruct gets a passage, a question and its answer, all model-written. Each method
ranks the passage's sentences. The measure is how far the answer's log-probability falls when its
top sentence, or its top three, are really left out. Every method gets the same sentences.

The five questions of a passage share the runs over it, through a key-value cache. So the time of
leave-one-out and of ContextCite is that of the runs which a single question needs.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from sklearn.linear_model import Lasso
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knowmat as km
from benchmarks import models
from knowmat.explain.prompt import pieces_of, prompt_among

SECTIONS = json.loads(Path(__file__).with_name("passages.json").read_bytes())["sections"]
LENGTHS = [3, 3, 3, 3, 4, 5, 6, 8]  # How many sections each passage has.
ABLATIONS = 64


class Passage:
    """One section, among others that only distract."""

    def __init__(self, number: int, lm, tokenizer) -> None:
        draw, others = random.Random(number), [n for n in range(len(SECTIONS)) if n != number]
        chosen = draw.sample([number, *draw.sample(others, LENGTHS[number] - 1)], LENGTHS[number])
        self.text = "\n\n".join(SECTIONS[n]["text"] for n in chosen)
        self.questions, self.spans = SECTIONS[number]["questions"], pieces_of(self.text, "sentence")
        self.lm, self.tokenizer = lm, tokenizer
        self.fallen = cache(self._log_probabilities)
        self._cached_ids, self._cache = [], transformers.DynamicCache()

    def ids(self, question: int, without: frozenset[int] = frozenset()) -> tuple[list[int], int]:
        """Those of the prompt and the answer, and how many are the answer's."""
        starts = [start for start, _ in self.spans] + [len(self.text)]
        kept = (
            self.text[starts[n] : starts[n + 1]] for n in range(len(self.spans)) if n not in without
        )
        asked, answer = self.questions[question]
        turn = [{"role": "user", "content": f"{''.join(kept).strip()}\n\n{asked}"}]
        prompt = self.tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, tokenize=False
        )
        own = self.tokenizer.encode(answer)
        return self.tokenizer.encode(prompt) + own, len(own)

    @torch.no_grad()
    def _log_probabilities(self, without: frozenset[int], question: int) -> np.ndarray:
        """Of each token of the answer. The tokens that the last run began with do not run again."""
        ids, count = self.ids(question, without)
        same = next(
            (n for n, (a, b) in enumerate(zip(ids, self._cached_ids, strict=False)) if a != b), 0
        )
        same = min(same, len(ids) - count - 1)
        if same:
            self._cache.crop(same - self._cache.get_seq_length())
        else:
            self._cache = transformers.DynamicCache()
        options = {"past_key_values": self._cache, "logits_to_keep": count}
        logits, self._cached_ids = (
            self.lm(torch.tensor([ids[same:-1]]), **options).logits[0],
            ids[:-1],
        )
        return logits.log_softmax(-1)[range(count), ids[-count:]].double().numpy()

    def runs(self, ablations: list[frozenset[int]]) -> tuple[list[list[np.ndarray]], float]:
        """For each question and each ablation; and the seconds that the first question took."""
        seconds = 0.0
        for without in ablations:
            seconds += timed(lambda without=without: self.fallen(without, 0))[1]
            for question in range(1, len(self.questions)):
                self.fallen(without, question)
        return [[self.fallen(w, q) for w in ablations] for q in range(len(self.questions))], seconds

    def by_sentence(self, question: int, by_token: torch.Tensor) -> np.ndarray:
        message = f"{self.text}\n\n{self.questions[question][0]}"
        prompt = prompt_among(self.tokenizer, self.ids(question)[0][:-1], message, start=self.text)
        return np.array([by_token.numpy()[prompt.tokens_in(span)].sum() for span in self.spans])


def timed(work: Callable[[], object]) -> tuple[object, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def by_knowmat(passage: Passage, question: int) -> np.ndarray:
    asked, answer = passage.questions[question]
    options = {"tokenizer": passage.tokenizer, "chat": True, "context": passage.text}
    found = km.explain(passage.lm, asked, answer=answer, **options)
    return found.sources().sort_values("start")["heat"].to_numpy()


def by_gradient(passage: Passage, question: int) -> np.ndarray:
    ids, count = passage.ids(question)
    x = passage.lm.get_input_embeddings()(torch.tensor([ids[:-1]])).requires_grad_()
    logits = passage.lm(inputs_embeds=x, logits_to_keep=count, use_cache=False).logits[0]
    (slopes,) = torch.autograd.grad(logits.log_softmax(-1)[range(count), ids[-count:]].sum(), x)
    return passage.by_sentence(question, (slopes * x.detach())[0].sum(1))


@torch.no_grad()
def by_attention(passage: Passage, question: int) -> np.ndarray:
    """From the answer's positions, on average over all heads and layers."""
    (ids, count), lm = passage.ids(question), passage.lm
    before = lm(torch.tensor([ids[: -count - 1]]), logits_to_keep=1).past_key_values
    lm.set_attn_implementation("eager")
    found = lm(torch.tensor([ids[-count - 1 : -1]]), past_key_values=before, output_attentions=True)
    lm.set_attn_implementation("sdpa")
    return passage.by_sentence(question, torch.cat(found.attentions).mean((0, 1, 2)))


def by_leaving_one_out(passage: Passage) -> tuple[list[np.ndarray], float]:
    """From the last sentence to the first, so that each run starts from the cache."""
    ablations = [frozenset(), *(frozenset([n]) for n in reversed(range(len(passage.spans))))]
    runs, seconds = passage.runs(ablations)
    return [
        np.array([whole.sum() - own.sum() for own in rest[::-1]]) for whole, *rest in runs
    ], seconds


def by_context_cite(passage: Passage) -> tuple[list[np.ndarray], float]:
    """As Cohen-Wang et al. (2024): a lasso from the kept sentences to the answer's log-odds."""
    masks = np.random.default_rng(0).random((ABLATIONS, len(passage.spans))) < 0.5
    runs, seconds = passage.runs([frozenset(np.flatnonzero(~mask).tolist()) for mask in masks])
    found = []
    for own in runs:
        logs = np.array([tokens.sum() for tokens in own])
        odds = (logs - np.log1p(-np.exp(logs))) / len(own[0])
        fit = make_pipeline(StandardScaler(), Lasso(alpha=0.01)).fit(masks.astype(float), odds)
        found.append(fit[1].coef_ / fit[0].scale_)
    return found, seconds


def measured(passage: Passage) -> Iterator[dict[str, object]]:
    numbers, scores = range(len(passage.questions)), {}
    for name, method in (
        ("knowmat", by_knowmat),
        ("attention", by_attention),
        ("gradient × input", by_gradient),
    ):
        scores[name] = [timed(lambda q=q, method=method: method(passage, q)) for q in numbers]
    for name, method in ("leave-one-out", by_leaving_one_out), ("ContextCite", by_context_cite):
        each, seconds = method(passage)
        scores[name] = [(own, seconds) for own in each]
    for question in numbers:
        whole = passage.fallen(frozenset(), question).sum()
        for name, each in scores.items():
            order = np.argsort(-each[question][0], kind="stable").tolist()
            falls = {
                f"top {n}": whole - passage.fallen(frozenset(order[:n]), question).sum()
                for n in (1, 3)
            }
            yield {
                "method": name,
                **falls,
                "seconds": each[question][1],
                "tokens": len(passage.ids(question)[0]),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, nargs="+", default=range(len(LENGTHS)))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--out", type=Path, help="Keep finished passages here, and go on from them."
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    name = models.LANGUAGE["smollm2"]
    lm = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    km.explain(lm.requires_grad_(False), "A test", tokenizer=tokenizer)  # Reads the weights.
    options.out = options.out or Path(tempfile.mkdtemp())
    options.out.mkdir(parents=True, exist_ok=True)
    for number in options.passages:
        if not (path := options.out / f"{number}.csv").exists():
            pd.DataFrame(measured(Passage(number, lm, tokenizer))).to_csv(path, index=False)
    table = pd.concat(pd.read_csv(options.out / f"{number}.csv") for number in options.passages)
    means = table.drop(columns="tokens").groupby("method", sort=False).mean()
    for column in "top 1", "top 3":
        means[f"{column}, of leave-one-out's"] = means[column] / means[column]["leave-one-out"]
    means["time, of ContextCite's"] = means["seconds"] / means["seconds"]["ContextCite"]
    tokens = table["tokens"]
    print(f"{len(table) // len(means)} questions of {tokens.min():,} to {tokens.max():,} tokens")
    print(means.round(2).to_string())


if __name__ == "__main__":
    main()
