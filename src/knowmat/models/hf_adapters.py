"""A PEFT adapter, loaded on the base model that it names."""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.models.hf_weights import Checkpoint
from knowmat.models.hf_wrapped import Wrapped
from knowmat.models.own_output import agree, own_logits

_TASKS = {
    "SEQ_CLS": "text",
    "CAUSAL_LM": "causal",
    "SEQ_2_SEQ_LM": "seq2seq",
    "TOKEN_CLS": "tagging",
    "QUESTION_ANS": "span",
}
_HEAD = re.compile(r"(^|\.)(classifier(\.\d+)?|score|out_proj)\.weight$")


def checkpoint_at(source: str) -> Checkpoint:
    from transformers.utils import find_adapter_config_file

    whole = [*Path(source).glob("model*.safetensors"), *Path(source).glob("pytorch_model*.bin")]
    return Adapter(source) if not whole and find_adapter_config_file(source) else Checkpoint(source)


class Adapter(Checkpoint):
    """It is merged into its base where that leaves peft's output as it is."""

    def __init__(self, source: str) -> None:
        try:
            import peft
        except ImportError:
            raise KnowmatError(
                f"{source} is an adapter, which needs peft. In a clone of knowmat, run: "
                'pip install ".[hf]"'
            ) from None
        settings = peft.PeftConfig.from_pretrained(source)
        base = str(settings.base_model_name_or_path or "")
        try:
            super().__init__(base, settings.revision)
        except (OSError, ValueError) as error:
            raise InvalidInput(
                f"{source} is an adapter for {base!r}, which cannot be loaded. Set "
                "base_model_name_or_path in its adapter_config.json to that model's folder or name."
            ) from error
        self.adapter, self._task_type = source, settings.task_type
        # With no task type, peft notes the class that was tuned.
        self.architecture = (settings.auto_mapping or {}).get("base_model_class", self.architecture)
        saved = peft.load_peft_weights(source, device="cpu")
        self._rows = {
            key.removeprefix("base_model.").removeprefix("model."): value.shape[:1].numel()
            for key, value in saved.items()
        }
        if heads := [rows for key, rows in self._rows.items() if _HEAD.search(key)]:
            self.config.num_labels = heads[-1]

    @property
    def task(self) -> str | None:
        own = super().task
        task = _TASKS.get(self._task_type or "", own)
        return own if (task, own) == ("seq2seq", "speech") else task

    def holder_of(self, file: str) -> str:
        from transformers.utils import has_file

        return self.adapter if has_file(self.adapter, file) else self.source

    def pretrained(self, auto: Any, example: Mapping[str, Tensor]) -> Any:
        model = self._as_peft_loads(auto)
        if not model.active_peft_config.is_prompt_learning and not _adapts_tied_weight(model):
            own = own_logits(model, example)
            # Some kinds of adapter cannot be merged, and say so only when they are asked to.
            with (
                suppress(NotImplementedError, ValueError),
                warnings.catch_warnings(action="ignore"),
            ):
                merged = model.merge_and_unload().eval()
                if agree(own_logits(merged, example), own):
                    return merged
            model = self._as_peft_loads(auto)
        return Wrapped(model, model.main_input_name)

    def _as_peft_loads(self, auto: Any) -> Any:
        from peft import PeftModel, get_peft_model_state_dict

        options = {"config": copy.deepcopy(self.config), "ignore_mismatched_sizes": True}
        base, _ = self._read(auto, self._rows, **options)
        if self.task not in ("image", "sound", "ctc"):
            self._fit_vocabulary(base)
        model = PeftModel.from_pretrained(base, self.adapter, torch_device="cpu")
        # peft passes over weights that have no place in the model.
        placed = get_peft_model_state_dict(model, save_embedding_layers=False)
        unused = self._rows.keys() - {key.removeprefix("base_model.model.") for key in placed}
        if unused := {key for key in unused if "lora_" in key}:
            raise InvalidInput(
                f"{self.adapter} holds {min(unused)}, for which {self.source} has no place. Check "
                "base_model_name_or_path and task_type in its adapter_config.json."
            )
        return model.eval()

    def _fit_vocabulary(self, base: Any) -> None:
        """Make room for added tokens: those of the saved embeddings, or of a saved tokenizer."""
        from transformers import AutoTokenizer

        tables = base.get_input_embeddings(), base.get_output_embeddings()
        names = [name for name, module in base.named_modules() if module in tables]
        keys = [f"{name}{inside}.weight" for name in names for inside in ("", ".base_layer")]
        size = len(tables[0].weight)
        if saved := [self._rows[key] for key in keys if key in self._rows]:
            if saved[0] != size:
                base.resize_token_embeddings(saved[0], mean_resizing=False)
        elif self.holder_of("tokenizer_config.json") == self.adapter:
            tokenizer = AutoTokenizer.from_pretrained(self.adapter, trust_remote_code=False)
            if len(tokenizer) > size:
                base.resize_token_embeddings(len(tokenizer))


def _adapts_tied_weight(model: Any) -> bool:
    """Merging would change every layer that shares the weight. Trainable tokens mean to."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return any(
        uses[id(getattr(layer.base_layer, "weight", None))] > 1
        for layer in model.modules()
        if "base_layer" in layer._modules and not hasattr(layer, "trainable_tokens_delta")
    )
