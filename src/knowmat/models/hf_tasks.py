"""What a Hugging Face model does, from the name of its class and its configuration."""

from typing import Any

from knowmat.core.errors import InvalidInput

# Each task's class in transformers.
AUTO_CLASSES = {
    "image": "AutoModelForImageClassification",
    "text": "AutoModelForSequenceClassification",
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "tagging": "AutoModelForTokenClassification",
    "span": "AutoModelForQuestionAnswering",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "sound": "AutoModelForAudioClassification",
    "ctc": "AutoModelForCTC",
    "speech": "AutoModelForSpeechSeq2Seq",
    "seeing": "AutoModelForImageTextToText",
    "matching": "AutoModelForZeroShotImageClassification",
    "text embedding": "AutoModel",
    "image embedding": "AutoModel",
}
ONLY_EXPLAINED = {
    "masked": "a masked language model",
    "tagging": "a token classifier",
    "span": "a question-answering model",
    "seq2seq": "a sequence-to-sequence model",
    "sound": "a sound classifier",
    "ctc": "a speech recogniser",
    "speech": "a speech recogniser",
    "seeing": "a vision-language model",
    "matching": "a model that matches images with texts",
    "text embedding": "an embedding model",
    "image embedding": "an embedding model",
}
HEARING = ("sound", "ctc", "speech")
CONTINUING = ("causal", "seeing")
WRITING = ("seq2seq", "speech")
_ENDINGS = {
    "ForImageClassification": "image",
    "ForSequenceClassification": "text",
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
    "ModelWithLMHead": "causal",
    "ForMaskedLM": "masked",
    "ForTokenClassification": "tagging",
    "ForQuestionAnswering": "span",
    "ForAudioClassification": "sound",
    "ForCTC": "ctc",
}


def task_of(architecture: str, config: Any) -> str | None:
    from transformers.models.auto import modeling_auto as known

    def is_in(names: Any) -> bool:
        return architecture == names.get(config.model_type)

    if is_in(known.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES):
        return "speech"
    if is_in(known.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES):
        return "sound"
    is_plain = config.is_encoder_decoder or "ForCausalLM" in architecture
    if is_in(known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES) and not is_plain:
        return "seeing"
    if is_in(known.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES):
        return "matching"
    if is_in(known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES) or "T5WithLMHead" in architecture:
        return "seq2seq"
    task = next((task for ending, task in _ENDINGS.items() if ending in architecture), None)
    if task != "causal":
        return task
    if config.model_type == "xlnet":
        raise InvalidInput(
            f"{architecture} reads both ways, and predicts a token only through its perm_mask and "
            "target_mapping. Hold the model in Python and pass it those tensors, with no tokenizer."
        )
    # XLM's class serves both tasks, and BERT's causal classes read both ways unless told not to.
    is_causal = getattr(config, "causal", getattr(config, "is_decoder", True))
    is_encoder = config.model_type in known.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    has_decoder = config.model_type in known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    return "masked" if is_encoder and not has_decoder and not is_causal else task


def task_of_model(model: Any) -> str | None:
    """The task of transformers' class that this module is, or derives from."""
    theirs = [kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers")]
    tasks = (task_of(kind.__name__, model.config) for kind in theirs if hasattr(model, "config"))
    return next(filter(None, tasks), None)
