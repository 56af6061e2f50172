"""The weights of a Hugging Face model, from a whole checkpoint."""

import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput, warn
from knowmat.models.hf_embedding import is_sentence_model
from knowmat.models.hf_tasks import task_of

_TRAINING_ONLY = ("num_batches_tracked", "masked_spec_embed")
# What published checkpoints keep from pre-training, and the constants of older releases.
_LEFTOVERS = re.compile(
    r"(^|\.)(pooler|cls|lm_head|mask_token|masked_spec_embed|position_ids|masked_bias|attn\.bias)\b"
)


class Checkpoint:
    """A hub repository or a folder.

    Attributes:
        config: the network's configuration.
        architecture: the name of its class.
    """

    def __init__(self, source: str, revision: str | None = None) -> None:
        from transformers import AutoConfig

        self.source, self._from = source, {"revision": revision, "trust_remote_code": False}
        self.config: Any = AutoConfig.from_pretrained(source, **self._from)
        self.architecture = (self.config.architectures or ["model with no stated architecture"])[0]
        if self.config.model_type == "timm_wrapper" and not self.config.architectures:
            self.architecture = "TimmWrapperForImageClassification"

    @property
    def task(self) -> str | None:
        from transformers.models.auto import modeling_auto as known

        task = task_of(self.architecture, self.config)
        if self.architecture == known.MODEL_FOR_IMAGE_MAPPING_NAMES.get(self.config.model_type):
            return task or "image embedding"
        # A sentence model often keeps the name of the language model that it was trained from.
        is_embedder = task in (None, "causal", "masked") and is_sentence_model(self.source)
        return "text embedding" if is_embedder else task

    def holder_of(self, file: str) -> str:
        """Where the tokenizer's or the processor's `file` is."""
        return self.source

    def untrained(self, auto: Any) -> Any:
        return auto.from_config(self.config).float().eval()

    def pretrained(self, auto: Any, example: Mapping[str, Tensor]) -> Any:
        """The network as it was saved. `example` is an input that it takes."""
        import transformers

        network, unused = self._read(auto)
        unused = [key for key in unused if not _LEFTOVERS.search(key)]
        if unused and not hasattr(transformers, self.architecture):
            raise InvalidInput(
                f"{self.source} was saved from a {self.architecture}, and transformers' "
                f"{type(network).__name__} has no place for its {unused[0]}. Load it with its own "
                "class, and pass that to knowmat.explain with tokenizer= or processor=."
            )
        if unused:
            warn(
                f"{type(network).__name__} does not use {len(unused):,} weights of {self.source}, "
                f"such as {unused[0]}. If yours does, load it with its own class and pass that."
            )
        return network

    def _read(
        self, auto: Any, replaced: Collection[str] = (), **options: Any
    ) -> tuple[Any, list[str]]:
        """The network, and the checkpoint's weights that it has no place for.

        Its own must all be in the checkpoint, or among those `replaced`.
        """
        from transformers.utils import logging

        bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        logging.set_verbosity_error()  # What matters in its report is checked below.
        try:
            network, report = auto.from_pretrained(
                self.source,
                dtype=torch.float32,
                output_loading_info=True,
                **self._from,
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
        return network.eval(), sorted(report["unexpected_keys"])
