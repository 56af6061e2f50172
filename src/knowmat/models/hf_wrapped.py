"""A model that is more than one of transformers' own: peft's, or a user's module around one."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core.class_names import class_names_of
from knowmat.core.errors import InvalidInput, first_line
from knowmat.core.outputs import Wrapper, logits_of
from knowmat.core.tokens import Vocabulary
from knowmat.models.hf_calls import arguments_for, steered, takes
from knowmat.models.hf_tasks import HEARING, WRITING, task_of_model
from knowmat.models.own_output import agree, example_inputs, own_logits

_AS_TENSORS = (
    "Leave out tokenizer= and processor=, and pass the tensors that the model takes, with labels= "
    "for the tokens."
)


class Wrapped(Wrapper):
    """Gives `model` the interface of transformers' own. Every logit comes from `model` itself.

    Attributes:
        inner: the Hugging Face model in it, if any, which supplies every other attribute.
    """

    def __init__(self, model: Any, main_input_name: str) -> None:
        from transformers import PretrainedConfig, PreTrainedModel

        super().__init__()
        self.training = False
        self.model, self.main_input_name = model, main_input_name
        self.inner: Any = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
        self.config = PretrainedConfig() if self.inner is None else copy.copy(self.inner.config)
        self.wrapped = self.inner if is_peft(model) else model
        self._virtual_tokens = 0
        if is_peft(model) and model.active_peft_config.is_prompt_learning:
            self._virtual_tokens = model.active_peft_config.num_virtual_tokens
            if getattr(self.config, "max_position_embeddings", 0) > self._virtual_tokens:
                self.config.max_position_embeddings -= self._virtual_tokens

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or name == "inner":
                raise
            return getattr(self.inner, name)

    @property
    def takes_options(self) -> Any:
        """The module whose signature says which options may be passed. A user's gets none."""
        return self.inner if is_library(self.model) else self

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), torch.zeros(0)).device

    def __call__(self, **inputs: Any) -> Any:
        """Not `forward`, since this is no layer of the model."""
        from transformers.utils import ModelOutput

        first, keywords = arguments_for(self.model, self.inner, self.main_input_name, inputs)
        output = self.model(*first, **keywords)
        if isinstance(output, Mapping) and "start_logits" in output:
            found = {key: output[key] for key in ("start_logits", "end_logits")}
        else:
            found = {"logits": logits_of(output)}
        if self._virtual_tokens and not self.config.is_encoder_decoder:
            # A learned prompt's positions come before the text's.
            length = inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"].shape[1]
            found = {
                key: logits if key == "logits" and logits.ndim < 3 else logits[:, -length:]
                for key, logits in found.items()
            }
        return ModelOutput(**found)

    def generate(self, **options: Any) -> Any:
        """What the Hugging Face model inside writes, steered by `model`'s logits if they differ."""
        writer = self._writer()
        output = writer.generate(**options)
        if writer is self.model:
            return output

        def inputs_with(ids: Tensor) -> dict[str, Tensor]:
            if not self.config.is_encoder_decoder:
                return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            keys = [key for key in (self.main_input_name, "attention_mask") if key in options]
            return {key: options[key] for key in keys} | {"decoder_input_ids": ids}

        sequences = output if isinstance(output, Tensor) else output["sequences"]
        written = inputs_with(sequences[:, :-1])
        if own_logits(writer, written).equal(own_logits(self, written)):
            return output
        return steered(writer, self.inner, lambda ids: own_logits(self, inputs_with(ids)), options)

    @property
    def generation_config(self) -> Any:
        return self._writer().generation_config

    def can_generate(self) -> bool:
        """Whether `generate` is the model's own."""
        return is_library(self.model) and self.inner.can_generate()

    def _writer(self) -> Any:
        writer = next((m for m in self.model.modules() if m is self.inner or is_peft(m)), None)
        if writer is None or not writer.can_generate():
            raise InvalidInput(
                f"{type(self.model).__name__} holds no Hugging Face model that can write. Leave "
                "out generate=, and its next token is explained."
            )
        return writer


def is_peft(model: Any) -> bool:
    return type(model).__module__.startswith("peft.") and hasattr(model, "active_peft_config")


def is_library(model: Any) -> bool:
    """Whether its `forward` is one that transformers or peft brings."""
    return is_peft(model) or type(model).forward.__module__.startswith("transformers")


def standard_task(model: Any) -> str | None:
    """The task of a model that is as transformers builds it, with its own `forward` and head."""
    if not is_library(model) or "forward" in vars(model) or not (task := task_of_model(model)):
        return None
    if task not in ("causal", "masked") or (head := model.get_output_embeddings()) is None:
        return task
    is_own = isinstance(head, nn.Linear) and head.out_features == _vocabulary_size(model)
    return task if is_own else None


def users_model(network: Any) -> nn.Module:
    return network.model if isinstance(network, Wrapped) else network


def examined(model: nn.Module, processor: Any) -> tuple[Wrapped, str, Sequence[str]]:
    """The model with its task and its outputs' names, which are found by calling it."""
    usual = next(filter(None, map(task_of_model, model.modules())), None) or _sense_of(processor)
    inputs = example_inputs(usual, processor)
    network, name = Wrapped(model, next(iter(inputs))), type(model).__name__
    if not takes(model, "decoder_input_ids"):
        inputs.pop("decoder_input_ids", None)
    try:
        logits = own_logits(network, inputs)
    except Exception as error:
        reason = first_line(error).partition(". ")[0]
        raise InvalidInput(
            f"{name} gives no logits when it is called with {', '.join(inputs)}: {reason}. "
            + _AS_TENSORS
        ) from error
    tokenizer = getattr(processor, "tokenizer", processor)
    task = _task(network, usual, inputs, logits, tokenizer)
    if task is None:
        raise InvalidInput(
            f"{name} returns shape {tuple(logits.shape)}, which is neither one row of classes nor "
            f"one for each token. {_AS_TENSORS}"
        )
    count = logits.shape[-1] if logits.ndim else 1
    names = class_names_of(model)
    if len(names) == count:
        return network, task, names
    if task not in ("image", "sound") and _are_tokens(count, network, tokenizer):
        return network, task, Vocabulary(tokenizer)
    if len(inner_names := class_names_of(network.inner)) == count:
        with suppress(RuntimeError, ValueError):  # It may have no head, or take other inputs.
            if _are_rescaled(logits, own_logits(network.inner, inputs)):
                return network, task, inner_names
    return network, task, [f"class {n}" for n in range(count)]


def _sense_of(processor: Any) -> str:
    """The classifier's task that goes with this kind of processor."""
    if hasattr(getattr(processor, "feature_extractor", processor), "sampling_rate"):
        return "sound"
    sees = hasattr(processor, "image_processor") or hasattr(processor, "preprocess")
    return "image" if sees else "text"


def _task(
    network: Wrapped, usual: str, inputs: Mapping[str, Tensor], logits: Tensor, tokenizer: Any
) -> str | None:
    """`usual` is the task of the model inside. None for outputs whose positions are not known."""
    if usual == "image":
        return usual
    if logits.ndim < 2 or logits.shape[:-1].numel() == 1:
        is_decoded = usual in WRITING and "decoder_input_ids" in inputs
        return None if is_decoded else "sound" if usual in HEARING else "text"
    if logits.ndim != 3:
        return None
    (_, positions, count), ids = logits.shape, inputs.get("input_ids")
    are_tokens = usual != "sound" and _are_tokens(count, network, tokenizer)
    if "decoder_input_ids" in inputs:
        return usual if are_tokens and positions == inputs["decoder_input_ids"].shape[1] else None
    if ids is None:
        return usual if usual == "ctc" and are_tokens else None
    if usual == "span" and (positions, count) == (2, ids.shape[1]):
        return usual
    if usual == "causal" and are_tokens:
        return usual  # It is read from the end, so a prompt of its own may come first.
    if positions != ids.shape[1]:
        return None
    if not are_tokens or usual == "tagging":
        return "tagging"
    changed = torch.cat([ids[:, :-1], (ids[:, -1:] + 1) % count], 1)
    if agree(own_logits(network, {**inputs, "input_ids": changed})[:, :-1], logits[:, :-1], 1e-6):
        return "causal"
    return "masked" if "mask_token" in tokenizer.special_tokens_map else None


def _are_tokens(count: int, network: Wrapped, tokenizer: Any) -> bool:
    return count in (_vocabulary_size(network), len(tokenizer))


def _vocabulary_size(model: Any) -> int | None:
    return getattr(model.config.get_text_config(decoder=True), "vocab_size", None)


def _are_rescaled(logits: Tensor, inner: Tensor) -> bool:
    """Whether these are the inner model's classes, perhaps at a temperature or as probabilities."""
    forms = inner, inner.softmax(-1), inner.log_softmax(-1), inner.sigmoid()
    return any(agree(logits / logits.norm(), form / form.norm()) for form in forms)
