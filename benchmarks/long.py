"""Long texts and half precision, beside autograd: `python -m benchmarks.long [context] [half]`.

`context` is one row's `heads()` on SmolLM2-135M under each rule. The peer is one forward and one
backward pass. Each runs once, in a process of its own, and its memory is the peak beside the model.
`half` is one row of a Llama of 1.2 billion random weights in bfloat16. There the two take turns.
In both, the model computes only the last position's logits, and its weights have no gradients.
"""

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
from torch import Tensor, nn

import knowmat as km
from benchmarks import few_rows, models
from benchmarks.measure import Reading, measure

RULES = ["chord", "paper", "tangent", "hybrid", "secant"]
LLAMA_3_2_1B = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip
HALF_TOKENS = 64


class Padded(models.NextToken):
    """The first tenth of the text is padding."""

    def forward(self, embeddings: Tensor) -> Tensor:
        count = embeddings.shape[1]
        mask = (torch.arange(count) >= count // 10)[None]
        options = {"attention_mask": mask, "logits_to_keep": 1, "use_cache": False}
        return self.lm(inputs_embeds=embeddings, **options).logits[:, -1]


def one_row(who: str, model: nn.Module, x: Tensor, baseline: Tensor) -> object:
    if who == "autograd":
        return few_rows.by_loop(model, x, 1)
    options = {"baseline": baseline} if who == "secant" else {"rule": who}
    return km.matrix(model, x, classes=[0], **options).heads()


def long_text(who: str, options: argparse.Namespace) -> Reading:
    """The text is the start of this project's docs, and the baseline is what follows it."""
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    name, count = models.LANGUAGE["smollm2"], options.tokens
    lm = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation=options.attention
    )
    model = (Padded if options.padded else models.NextToken)(lm).eval().requires_grad_(False)
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    x, baseline = lm.get_input_embeddings()(ids[: 2 * count].view(2, count)).split(1)
    one_row(who, model, x[:, :8], baseline[:, :8])  # This reads the weights from the disk.
    return measure(partial(one_row, who, model, x, baseline), x.device, trim=True)


def context(options: argparse.Namespace) -> None:
    print(f"{f'{options.tokens:,} tokens':14}{'seconds':>9}{'ratio':>8}{'GB':>8}{'ratio':>8}")
    peer = None
    for who in ("autograd", *options.rules):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                own = process.submit(long_text, who, options).result()
            except km.TooLarge as error:
                print(f"{who:14}{error}", flush=True)
                continue
        peer = peer or own
        print(
            f"{who:14}{own.seconds:9.1f}{own.seconds / peer.seconds:7.2f}×"
            f"{own.peak / 1e9:8.2f}{own.peak / peer.peak:7.2f}×",
            flush=True,
        )


def half(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA_3_2_1B)
    lm = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = models.NextToken(lm).eval().requires_grad_(False)
    x = lm.get_input_embeddings()(torch.randint(config.vocab_size, (1, HALF_TOKENS)))

    def ours() -> Tensor:
        return km.matrix(model, x, classes=[0]).dense()

    warnings.filterwarnings("ignore", "There is a performance drop")
    rivals = dict(few_rows.rivals(model, x, 1))
    model(x)
    first, who = few_rows.seconds(ours), min(rivals, key=lambda who: few_rows.seconds(rivals[who]))
    turns = [(few_rows.seconds(ours), few_rows.seconds(rivals[who])) for _ in range(options.turns)]
    own, theirs = map(median, zip(*turns, strict=True))
    ratios = sorted(mine / peer for mine, peer in turns)
    print(
        f"Llama in bfloat16, {HALF_TOKENS} tokens: knowmat {own:.2f} s, {who} {theirs:.2f} s, "
        f"{median(ratios):.2f}× ({ratios[0]:.2f}–{ratios[-1]:.2f}). The first call, which also "
        f"pushes the self-check's probe, took {first:.2f} s."
    )


def main() -> None:
    parts = {"context": context, "half": half}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa")
    parser.add_argument("--padded", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"No part {unknown.pop()}; choose from {' '.join(parts)}.")
    torch.set_num_threads(options.threads)
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
