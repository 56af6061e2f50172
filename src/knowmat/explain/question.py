"""What the user asks, what that means for a model, and what the kinds of question share."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.core.classes import Names
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Inputs, Key
from knowmat.core.outputs import Model, Position
from knowmat.core.records import About, Origin, Readout
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.models.hf_modules import Around
from knowmat.models.own_output import harmless_options
from knowmat.report.record import Prompt

BESIDE_IDS = ("attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Asked:
    """The options of `explain` that choose what is explained."""

    target: int | str | None = None
    against: int | str | None = None
    at: Position | str | None = None
    chat: bool = False
    generate: int | None = None
    context: str | None = None
    answer: str | None = None
    image: Any = None
    prompts: Sequence[str] | None = None
    hold: Sequence[Key] | None = None

    def options(self) -> set[str]:
        """The names of those that were given, beside the target and the class against it."""
        given = {k for k, value in vars(self).items() if value is not None and value is not False}
        return given - {"target", "against"}


@dataclass(frozen=True)
class Question:
    """The arguments of `matrix`, and what its result should know.

    Attributes:
        function: from `inputs` to one row of scores, which `names` names.
        parts: fields of each input's `Part`.
        target: the output to explain, if the question has settled that.
        is_of_classes: the scores are the model's own classes, which the user may give other names.
        prompt: the user's own text among `input_ids`.
        keeps_places: `function` reads a position by its number, so no token can be left out.
        answer: the text of each of its tokens, where the scores are theirs.
        blurs: its inputs are all images, which are measured from blurred copies by default.
    """

    function: Model
    inputs: Inputs
    names: Names
    about: About
    parts: Mapping[Key, Mapping[str, Any]] = field(default_factory=dict)
    at: Position | None = None
    target: int | None = None
    is_of_classes: bool = False
    hold: Sequence[Key] = ()
    prompt: Prompt | None = None
    keeps_places: bool = False
    answer: Sequence[str] = ()
    blurs: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.function, Scores) and isinstance(self.inputs, Mapping):
            self.function.try_options(self.inputs)

    def without_tokens(self, is_gone: Tensor) -> tuple[Model, dict[Key, Tensor]]:
        """The function, and its changed inputs. Tokens that must keep their places are hidden."""
        assert isinstance(self.inputs, Mapping)
        ids = self.inputs["input_ids"]
        is_gone = is_gone.to(ids.device)
        if self.keeps_places and "attention_mask" in self.inputs:
            return self.function, {"attention_mask": self.inputs["attention_mask"] * ~is_gone}
        if self.keeps_places:
            raise InvalidInput(
                "The model takes no attention_mask, so no word can be hidden from it."
            )
        own = (key for key in self.inputs if key in ("input_ids", *BESIDE_IDS))
        function = self.function
        function = function.without_tokens(is_gone) if isinstance(function, Scores) else function
        return function, {key: self.inputs[key][:, ~is_gone] for key in own}


@dataclass(frozen=True)
class Kind:
    """One kind of question.

    Attributes:
        task: that of the models which it is put to, as in `LoadedModel`.
        options: those of `Asked` that it takes, beside the target and the class against it.
    """

    ask: Callable[[LoadedModel, Sample, Asked], Question]
    task: str
    options: Collection[str] = ()


class Scores(Around):
    """A Hugging Face model, with `read` applied to its output.

    `options` only save work, and are passed once `try_options` has found that they change nothing.
    So `read` must count positions from the end if they hold `logits_to_keep`.

    Args:
        fixed: further inputs, which have no columns.
        converted: what makes the network's own of some inputs.
    """

    def __init__(
        self,
        network: Any,
        read: Callable[[Any], Tensor],
        fixed: Mapping[str, Tensor] | None = None,
        converted: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(network)
        self._fixed, self._converted = fixed or {}, converted or {}
        self._read, self._untried = read, options | {"use_cache": False}
        self._options: dict[str, Any] = {}

    def try_options(self, inputs: Mapping[str, Tensor]) -> None:
        own = whole_inputs(inputs, self._fixed, self._converted)
        self._options |= harmless_options(self.network, own, **self._untried)
        self._untried = {}

    def without_tokens(self, is_gone: Tensor) -> "Scores":
        """For a shorter text. A fixed input may give the type of each of the prompt's tokens."""
        other = copy.copy(self)
        other._fixed = {
            key: tensor[:, ~is_gone[: tensor.shape[1]]] if key in BESIDE_IDS else tensor
            for key, tensor in self._fixed.items()
        }
        return other

    def forward(self, **inputs: Any) -> Tensor:
        own = whole_inputs(inputs, self._fixed, self._converted)
        return self._read(self.network(**own, **self._options))


class Cosine(Around):
    """Of the vectors that an embedding model gives its two inputs."""

    NAMES = ("cosine similarity",)

    def forward(self, **inputs: Tensor) -> Tensor:
        first, second = (F.normalize(self.network(x)) for x in inputs.values())
        return (first * second).sum(1, keepdim=True)


def whole_inputs(
    inputs: Mapping[str, Any],
    fixed: Mapping[str, Tensor],
    converted: Mapping[str, Callable[[Tensor], Tensor]],
) -> dict[str, Any]:
    """As in `Scores`. A fixed input that gives each token's type goes on as text."""
    own = {key: converted[key](x) if key in converted else x for key, x in inputs.items()}
    for key, tensor in fixed.items():
        is_beside = key in BESIDE_IDS and "input_ids" in inputs
        more = inputs["input_ids"].shape[1] - tensor.shape[1] if is_beside else 0
        own[key] = F.pad(tensor, (0, more)) if more else tensor
    return own


def about(sample: Sample, readout: Readout | None = None) -> About:
    return About(readout=readout or Readout(), origin=Origin(name=sample.name))


def network_of(model: LoadedModel) -> Any:
    """The model, with the interface of transformers' own: `config`, `device`, `generate`."""
    module: Any = model.module
    return module.network


def text_of(model: LoadedModel, sample: Sample) -> str:
    text = sample.read().data
    if not isinstance(text, str):
        raise InvalidInput(f"{model.name} takes texts, and {sample.name} is not one. Use --text.")
    return text


def centred(logits: Tensor) -> Tensor:
    """A vocabulary's logits share a large offset, which would be all that a map showed."""
    return logits - logits.mean(-1, keepdim=True)


def vocabulary_at(position: int, asked: Asked) -> Callable[[Any], Tensor]:
    """The logits at one position. A difference of two has no offset to take away."""
    if asked.against is not None:
        return lambda output: output.logits[:, position]
    return lambda output: centred(output.logits[:, position])


def position_among(tokens: Sequence[str], at: object) -> int:
    """`at` is a token's number, or its text."""
    if isinstance(at, int) and -len(tokens) <= at < len(tokens):
        return at % len(tokens)
    if isinstance(at, str):
        bare = [token.strip().removeprefix("##") for token in tokens]
        folded = [token.casefold() for token in bare]
        if at.strip() in bare:
            return bare.index(at.strip())
        if at.strip().casefold() in folded:
            return folded.index(at.strip().casefold())
    listed = ", ".join(f"{number} {token!r}" for number, token in enumerate(tokens[:40]))
    raise InvalidInput(
        f"There is no position {at!r}. Give one of these, by number or text: {listed}."
    )


@torch.no_grad()
def output_of(network: Any, inputs: Mapping[str, Tensor]) -> Any:
    return network(**inputs)
