"""The weights of a Hugging Face model: a whole checkpoint, or a PEFT adapter on its base."""

import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from knowmat.core.errors import InvalidInput, KnowmatError

_ARCHITECTURES = {"SEQ_CLS": "ForSequenceClassification", "CAUSAL_LM": "ForCausalLM"}
_TRAINING_ONLY = ("num_batches_tracked", "masked_spec_embed")
_HEAD = re.compile(r"\.(classifier|score|out_proj)\.weight$")


class Checkpoint:
    """A hub repository or a folder.

    Attributes:
        config: the network's configuration.
        architecture: the name of its class, whose ending gives its task.
    """

    def __init__(self, source: str) -> None:
        from transformers import AutoConfig

        self.source = source
        self.config: Any = AutoConfig.from_pretrained(source, trust_remote_code=False)
        self.architecture = (self.config.architectures or ["model with no stated architecture"])[0]

    def holder_of(self, file: str) -> str:
        """Where the tokenizer's or the processor's `file` is."""
        return self.source

    def network(self, auto: Any, pretrained: bool) -> nn.Module:
        if not pretrained:
            return auto.from_config(self.config).float().eval()
        return self._pretrained(auto)

    def _pretrained(self, auto: Any, replaced: Collection[str] = (), **options: Any) -> nn.Module:
        """The network, whose weights must all be in the checkpoint or among those `replaced`."""
        from transformers.utils import logging

        bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        logging.set_verbosity_error()  # What matters in its report is checked below.
        try:
            network, report = auto.from_pretrained(
                self.source,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()
        resized = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
        for key in sorted([*report["missing_keys"], *resized]):
            if not key.endswith(_TRAINING_ONLY) and key not in replaced:
                raise InvalidInput(
                    f"The checkpoint of {self.source} lacks {key}, which would be left random. Use "
                    "a checkpoint that was saved from the whole model."
                )
        return network.eval()


class Adapter(Checkpoint):
    """A LoRA or similar adapter, merged into the base model that it names."""

    def __init__(self, source: str) -> None:
        try:
            import peft
        except ImportError:
            raise KnowmatError(
                f"{source} is an adapter, which needs peft. In a clone of knowmat, run: "
                'pip install ".[hf]"'
            ) from None
        settings = peft.PeftConfig.from_pretrained(source)
        if settings.is_prompt_learning:
            raise InvalidInput(
                f"{source} is a learned prompt, which cannot be merged into the weights. Load it "
                "with peft and call knowmat.matrix."
            )
        base = str(settings.base_model_name_or_path or "")
        try:
            super().__init__(base)
        except (OSError, ValueError) as error:
            raise InvalidInput(
                f"{source} is an adapter for {base!r}, which cannot be loaded. Set "
                "base_model_name_or_path in its adapter_config.json to that model's folder or name."
            ) from error
        self.adapter = source
        if task := settings.task_type:
            self.architecture = _ARCHITECTURES.get(task, f"model for {task}")
        saved = peft.load_peft_weights(source, device="cpu")
        self.saved = {key.removeprefix("base_model.model.") for key in saved}
        if heads := [value for key, value in saved.items() if _HEAD.search(key)]:
            self.config.num_labels = len(heads[-1])

    def holder_of(self, file: str) -> str:
        from transformers.utils import has_file

        return self.adapter if has_file(self.adapter, file) else self.source

    def _pretrained(self, auto: Any, replaced: Collection[str] = (), **options: Any) -> nn.Module:
        from peft import PeftModel, get_peft_model_state_dict

        options = {"config": self.config, "ignore_mismatched_sizes": True}
        model = PeftModel.from_pretrained(
            super()._pretrained(auto, self.saved, **options), self.adapter, torch_device="cpu"
        )
        # peft passes over weights that have no place in the model.
        placed = get_peft_model_state_dict(model, save_embedding_layers=False)
        unused = self.saved - {key.removeprefix("base_model.model.") for key in placed}
        if unused := {key for key in unused if "lora_" in key}:
            raise InvalidInput(
                f"{self.adapter} holds {min(unused)}, for which {self.source} has no place. Check "
                "base_model_name_or_path and task_type in its adapter_config.json."
            )
        return model.merge_and_unload().eval()


def checkpoint_at(source: str) -> Checkpoint:
    from transformers.utils import find_adapter_config_file

    whole = [*Path(source).glob("model*.safetensors"), *Path(source).glob("pytorch_model*.bin")]
    return Adapter(source) if not whole and find_adapter_config_file(source) else Checkpoint(source)
