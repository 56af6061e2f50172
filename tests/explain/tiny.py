"""Small Hugging Face models that need no download."""

import pytest

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "initializer_range": 0.5}
TWO_SIDED = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
TWO_SIDED |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
TWO_SIDED |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "tie_word_embeddings": False}
TWO_SIDED |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def letters(byte_fallback=True):
    """Lower-case letters and digits, "100", and a token for each byte of anything else."""
    names = ["<unk>", "<s>", "</s>", *"▁abcdefghijklmnopqrstuvwxyz0123456789", "10", "100"]
    names += [f"<0x{n:02X}>" for n in range(256)] if byte_fallback else []
    vocabulary = {name: n for n, name in enumerate(names)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=[("1", "0"), ("10", "0")])


def byte_level():
    """As GPT-2's, with one token that ends 今 and starts the next character."""
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {name: n for n, name in enumerate([*sorted(ByteLevel.alphabet()), "Ĭå"])}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("Ĭ", "å")])


def llama(size, **settings):
    """With these settings for `generate`."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=size, **SMALL))
    model.generation_config.update(**settings)
    return model.eval()


def bart(size, positions=128, **settings):
    config = transformers.BartConfig(
        vocab_size=size, max_position_embeddings=positions, forced_eos_token_id=None, **TWO_SIDED
    )
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.update(**settings)
    return model.eval()


def dictated(ids):
    """A `sequence_bias` that has a model write `ids`, whatever its logits."""
    return [[ids[: n + 1], 1e3 * (n + 1)] for n in range(len(ids))]
