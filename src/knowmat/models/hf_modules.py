"""The modules that knowmat puts around a Hugging Face model.

The names of these classes enter the fingerprints of stored results.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from knowmat.core.outputs import Wrapper
from knowmat.models.own_output import agree, harmless_options, own_logits


class Around(Wrapper):
    """Calls `network`, which is one of transformers' models or a `Wrapped`."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.wrapped = network.wrapped if isinstance(network, Wrapper) else network
        self.network = network


class FromTokens(Around):
    """Takes what the model's tokenizer or processor gives."""

    def forward(self, **inputs: Any) -> Any:
        return self.network(**inputs)


class WithProcessor(FromTokens):
    """For a model that takes texts and images."""

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(network)
        self.processor = processor


class _ImageClassifier(Around):
    def forward(self, x: Tensor) -> Tensor:
        return self.network(pixel_values=x).logits


class _TextModel(Around):
    """From input embeddings, (N, tokens, width), to the labels' or the next token's logits."""

    def __init__(self, network: Any, causal: bool, example: Mapping[str, Tensor]) -> None:
        super().__init__(network)
        self.causal = causal
        options = {"use_cache": False} | ({"logits_to_keep": 1} if causal else {})
        self.options = harmless_options(network, self._own_inputs(example), **options)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self._row(self.network(inputs_embeds=embeddings, **self.options).logits)

    @torch.no_grad()
    def embed(self, ids: list[int]) -> Tensor:
        return self.network.get_input_embeddings()(torch.tensor([ids], device=self.network.device))

    @torch.no_grad()
    def faithful_embeddings(self, encoding: Mapping[str, Tensor]) -> Tensor | None:
        """None if they give other logits than `encoding`: some models read the ids themselves."""
        x = self.embed(encoding["input_ids"][0].tolist())
        own = self._row(own_logits(self.network, self._own_inputs(encoding), **self.options))
        return x if agree(self(x), own, 1e-3) else None

    def _own_inputs(self, encoding: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {"input_ids": encoding["input_ids"]} if self.causal else encoding

    def _row(self, logits: Tensor) -> Tensor:
        return logits[:, -1] if self.causal else logits


class _EncoderDecoderClassifier(_TextModel):
    """BART's and T5's classifiers, which take only token ids.

    Their decoder reads the text too, one position later, and the head reads its last position.
    """

    def forward(self, embeddings: Tensor) -> Tensor:
        start = self.embed([self.network.config.decoder_start_token_id])
        shifted = torch.cat([start.expand(len(embeddings), -1, -1), embeddings[:, :-1]], 1)
        hidden = self.network.base_model(
            inputs_embeds=embeddings, decoder_inputs_embeds=shifted, use_cache=False
        )[0]
        return self.network.classification_head(hidden[:, -1])


def module_for(network: Any, task: str, example: Mapping[str, Tensor] | None = None) -> Around:
    """With an `example` of its inputs, a text model takes embeddings, as `compute` needs."""
    if task == "image":
        return _ImageClassifier(network)
    if example is None or task not in ("text", "causal"):
        return FromTokens(network)
    has_decoder = hasattr(network, "classification_head") and network.config.is_encoder_decoder
    kind = _EncoderDecoderClassifier if has_decoder else _TextModel
    return kind(network, task == "causal", example)
