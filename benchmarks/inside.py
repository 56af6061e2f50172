"""Looking inside real models: `python -m benchmarks.inside [cuts] [cost] [patching] [baseline]`."""

from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
import transformers
from torch import Tensor

import knowmat as km
from benchmarks import models
from benchmarks.measure import measure, run_parts

RULES = ("tangent", "chord", "hybrid", "secant")
POSITIONS = 5
# A template, the name that is the answer, and the name that is repeated.
PROMPTS = [
    ("When {0} and {1} went to the store, {2} gave a drink to", " Mary", " John"),
    ("When {1} and {0} went to the park, {2} gave a ball to", " Tom", " James"),
    ("After {0} and {1} went to the school, {2} gave a book to", " Alice", " Bob"),
    ("While {1} and {0} were at the office, {2} gave a pen to", " Sarah", " David"),
    ("When {0} and {1} got to the station, {2} handed a ticket to", " Paul", " Anna"),
    ("Then {1} and {0} went to the garden, and {2} gave a rose to", " Emma", " Mark"),
    ("After {0} and {1} left the restaurant, {2} gave a ring to", " Kate", " Peter"),
    ("When {1} and {0} arrived at the house, {2} passed a key to", " Dan", " Laura"),
]
# How the slopes of both inputs are combined was chosen on the prompts above, and not on these.
OTHER_PROMPTS = [
    ("When {0} and {1} went to the beach, {2} gave a towel to", " Lisa", " Kevin"),
    ("After {1} and {0} finished the lesson, {2} gave a pencil to", " Adam", " Rachel"),
    ("While {0} and {1} were at the market, {2} handed an apple to", " Jane", " Eric"),
    ("When {1} and {0} reached the hotel, {2} passed a bag to", " Sam", " Amy"),
    ("As {0} and {1} sat in the kitchen, {2} offered a cookie to", " Michael", " Susan"),
    ("When {1} and {0} visited the museum, {2} gave a map to", " Helen", " George"),
    ("After {0} and {1} had lunch, {2} gave a napkin to", " Ryan", " Jessica"),
    ("Then {1} and {0} drove to the hospital, and {2} gave a card to", " Nancy", " Steve"),
]
SITES = {"residual stream": "", "attention output": ".attn", "MLP output": ".mlp"}


@dataclass
class NameTask:
    """GPT-2 on indirect objects. The corrupt prompt repeats the other name, which flips it."""

    lm: transformers.GPT2LMHeadModel
    tokenizer: transformers.PreTrainedTokenizerBase

    @staticmethod
    def load() -> "NameTask":
        name = "openai-community/gpt2"
        lm = transformers.GPT2LMHeadModel.from_pretrained(name).eval().requires_grad_(False)
        return NameTask(lm, transformers.AutoTokenizer.from_pretrained(name))

    def case(self, template: str, answer: str, repeated: str):
        """The logit difference as a function of embeddings, and the clean and corrupt ones."""
        (right,), (wrong,) = self.tokenizer([answer, repeated]).input_ids
        names = answer.strip(), repeated.strip()
        texts = [template.format(*names, again) for again in names[::-1]]
        clean, corrupt = self.lm.transformer.wte(torch.tensor(self.tokenizer(texts).input_ids))

        def difference(embeddings: Tensor) -> Tensor:
            logits = self.lm(inputs_embeds=embeddings, logits_to_keep=1, use_cache=False).logits
            return logits[:, -1, right] - logits[:, -1, wrong]

        return difference, clean[None], corrupt[None]

    def real(self, model, clean, corrupt, layers) -> Tensor:
        """The change of the output for each layer and each of the last positions, by hooks."""
        modules, kept = [self.lm.get_submodule(layer) for layer in layers], {}

        def first(output):
            return output[0] if isinstance(output, tuple) else output

        def keep(module, arguments, output):
            kept[module] = first(output).clone()

        def patch(module, arguments, output):
            last = torch.arange(-POSITIONS, 0)
            first(output)[torch.arange(POSITIONS), last] = kept[module][0, last]

        hooks = [module.register_forward_hook(keep) for module in modules]
        model(clean)
        for hook in hooks:
            hook.remove()
        changed = []
        for module in modules:
            with module.register_forward_hook(patch):
                changed.append(model(corrupt.repeat(POSITIONS, 1, 1)))
        return torch.cat(changed) - model(corrupt)


def estimated(model, clean, corrupt, layers, rule) -> Tensor:
    effects = km.patching(model, clean, corrupt, *layers, rule=rule).values()
    return torch.cat([units[0, 0, -POSITIONS:].sum(1) for units in effects])


def patching() -> None:
    task = NameTask.load()
    _correlations(task, PROMPTS)
    _correlations(task, OTHER_PROMPTS)


def _correlations(task: NameTask, prompts) -> None:
    layers = [f"transformer.h.{n}{ending}" for ending in SITES.values() for n in range(12)]
    found: dict[str, list[Tensor]] = {name: [] for name in ("real", *RULES)}
    for prompt in prompts:
        case = *task.case(*prompt), layers
        found["real"].append(task.real(*case))
        for rule in RULES:
            found[rule].append(estimated(*case, rule))
    print(f"Pearson's r with real patching over {len(prompts)} prompts (lowest for one prompt)")
    by_site = {name: torch.stack(rows).chunk(len(SITES), 1) for name, rows in found.items()}
    for rule in RULES:
        for site, ours, real in zip(SITES, by_site[rule], by_site["real"], strict=True):
            lowest = min(map(_pearson, ours, real))
            print(f"{rule:9}{site:18}{_pearson(ours, real):.3f} ({lowest:.3f})")


def _pearson(a: Tensor, b: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1])


def _cases():
    yield "ResNet-50", *_first(models.load("resnet50", 1))
    vit = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    yield "ViT-B/16", vit.eval().requires_grad_(False), models.photographs(1)[0]
    for name in ("gpt2", "smollm2"):
        yield name, *_first(models.load(name, 1))


def _first(loaded):
    return loaded[0], loaded[1][0]


def _baseline(x: Tensor) -> Tensor | str:
    """A blurred image, or a text with its tokens in another order."""
    return "blur" if x.ndim == 4 else x.roll(1, 1)


def cuts() -> None:
    print("The largest error of any layer's cut, relative to the largest logit; top 5 classes")
    for name, model, x in _cases():
        for rule in RULES:
            M = km.matrix(
                model, x, "top5", rule, baseline=_baseline(x) if rule == "secant" else None
            )
            M.through(*M.layers)
            print(f"{name:12}{rule:9}{len(M.layers):4} layers  {M.residual:.1e}")


def cost() -> None:
    def one_row(model, x):
        return km.matrix(model, x, [0]).dense()

    def all_layers(model, x):
        M = km.matrix(model, x, [0])
        return M.through(*M.layers)

    print("One class at all layers over one row, each from the call of km.matrix; 9 turns")
    for name, model, x in _cases():
        turns = [
            [measure(partial(job, model, x), x.device).seconds for job in (one_row, all_layers)]
            for _ in range(10)
        ][1:]
        ratios = sorted(layers / row for row, layers in turns)
        print(f"{name:12}{median(ratios):.2f} ({ratios[0]:.2f}–{ratios[-1]:.2f})")


def baseline() -> None:
    def one_row(model, x, baseline):
        return km.matrix(model, x, [0], baseline=baseline).dense()

    print("One row with a baseline over one without, each from the call of km.matrix; 9 turns")
    for name, model, x in _cases():
        turns = [
            [measure(partial(one_row, model, x, b), x.device).seconds for b in (None, _baseline(x))]
            for _ in range(10)
        ][1:]
        ratios = sorted(secant / chord for chord, secant in turns)
        print(f"{name:12}{median(ratios):.2f} ({ratios[0]:.2f}–{ratios[-1]:.2f})")
    print("One row of ResNet-18 over a background: seconds, and peak memory beside the background")
    model, x = _first(models.load("resnet18", 1))
    photographs = torch.cat(list(models.photographs(64)))
    for count in (1, 4, 16, 64):
        M = km.matrix(model, x, [0], baseline=photographs[:count])
        reading = measure(M.dense, x.device, trim=True)
        print(f"{count:4} {reading.seconds:6.2f} s {reading.peak / 1e6:6.0f} MB")


if __name__ == "__main__":
    run_parts(cuts, cost, patching, baseline)
