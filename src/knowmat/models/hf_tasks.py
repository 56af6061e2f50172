"""What a Hugging Face model does, from the name of its class."""

from typing import Any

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
}
ONLY_EXPLAINED = {
    "masked": "a masked language model",
    "tagging": "a token classifier",
    "span": "a question-answering model",
    "seq2seq": "a sequence-to-sequence model",
    "sound": "a sound classifier",
    "ctc": "a speech recogniser",
    "speech": "a speech recogniser",
}
HEARING = ("sound", "ctc", "speech")
_ENDINGS = {
    "ForImageClassification": "image",
    "ForSequenceClassification": "text",
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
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
    if is_in(known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES) or "T5WithLMHead" in architecture:
        return "seq2seq"
    return next((task for ending, task in _ENDINGS.items() if ending in architecture), None)
