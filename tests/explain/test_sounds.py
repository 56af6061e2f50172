"""Sounds in arrays, their length, and their axis of time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.explain.tiny import SMALL, TWO_SIDED, letters, transformers

soundfile = pytest.importorskip("soundfile")
RATE = 16000
pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


def noise(seconds):
    return np.random.default_rng(0).uniform(-0.5, 0.5, round(seconds * RATE)).astype("float32")


def ast():
    """It hears one second."""
    config = transformers.ASTConfig(max_length=100, num_mel_bins=32, **SMALL)
    extractor = transformers.ASTFeatureExtractor(max_length=100, num_mel_bins=32)
    return transformers.ASTForAudioClassification(config).eval(), extractor


def whisper():
    """It hears one second, and never ends its transcript."""
    tokenizer = letters(byte_fallback=False)
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer), max_source_positions=50, max_target_positions=100, **TWO_SIDED
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.update(suppress_tokens=[0, 1, 2], begin_suppress_tokens=None)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    return model, SimpleNamespace(feature_extractor=extractor, tokenizer=tokenizer)


def parakeet():
    names = ["<unk>", *(f"▁{c}" for c in "abcdefgh"), *"abcdefgh", "<pad>"]
    tokenizers = pytest.importorskip("tokenizers")
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    pieces.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=pieces, pad_token="<pad>")
    encoder = SMALL | {"subsampling_conv_channels": 4}
    config = transformers.ParakeetCTCConfig(
        vocab_size=len(names), pad_token_id=len(names) - 1, encoder_config=encoder
    )
    processor = transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(), tokenizer)
    return transformers.ParakeetForCTC(config).eval(), processor


@pytest.mark.parametrize(
    ("subtype", "convert"),
    [
        ("PCM_16", lambda path: soundfile.read(path, dtype="int16")[0]),
        ("PCM_16", lambda path: torch.tensor(soundfile.read(path, dtype="int16")[0])[None]),
        ("PCM_16", lambda path: soundfile.read(path, dtype="int16")[0].astype(">i2")),
        ("PCM_24", lambda path: soundfile.read(path, dtype="int32")[0]),
        ("PCM_U8", lambda path: np.frombuffer(path.read_bytes()[44:], "uint8")),
    ],
)
def test_integer_samples_are_heard_as_their_file_is(subtype, convert, tmp_path):
    (model, extractor), path = ast(), tmp_path / "sound.wav"
    soundfile.write(path, noise(0.5), RATE, subtype)
    found = km.explain(model, convert(path), processor=extractor, rate=RATE)
    assert_close(found.matrix.input, km.explain(model, path, processor=extractor).matrix.input)


def test_16_bit_samples_are_scaled_for_a_users_own_model():
    samples = np.array([16384, -8192, 0, 4096], "int16")
    found = km.explain(nn.Linear(4, 2), samples, rate=RATE)
    assert found.matrix.input.tolist() == [[0.5, -0.25, 0, 0.125]]


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_samples_of_unknown_scale_are_refused(dtype):
    model, extractor = ast()
    with pytest.raises(km.InvalidInput, match="32768"):
        km.explain(model, (32768 * noise(0.5)).astype(dtype), processor=extractor, rate=RATE)


@pytest.mark.parametrize("make", [ast, whisper])
def test_a_sound_that_the_model_would_cut_is_refused(make):
    model, processor = make()
    with pytest.raises(km.TooLarge, match=r"1\.10 seconds.*only the first 1\."):
        km.explain(model, noise(1.1), processor=processor, rate=RATE)


def test_a_transcript_goes_past_64_tokens():
    model, processor = whisper()
    found = km.explain(model, noise(1), processor=processor, rate=RATE)
    features = processor.feature_extractor(noise(1), sampling_rate=RATE, return_tensors="pt")
    ids = model.generate(**features, max_new_tokens=96)[0].tolist()
    assert found.matrix.shape[0] == len(ids) == 96
    assert found.answer.strip() == processor.tokenizer.decode(ids).strip()


@pytest.mark.parametrize(("make", "seconds"), [(ast, 0.6), (parakeet, 0.6), (parakeet, 1.5)])
def test_a_spectrogram_with_time_first_is_drawn_along_time(make, seconds, tmp_path):
    model, processor = make()
    found = km.explain(model, noise(seconds), processor=processor, rate=RATE, target=0)
    (drawn,), frames = found.to_dict()["inputs"], round(100 * seconds)
    by_frame = found.heatmap().reshape(found.matrix.input.shape[1], -1).sum(1)
    assert drawn["per"] == "10 ms"
    assert_close(torch.tensor(drawn["values"][0]), by_frame[:frames])
    found.save(tmp_path / "page.html")
    assert '"rate": 100' in (tmp_path / "page.html").read_text("utf-8")


def test_word_pieces_are_joined_into_the_models_own_words():
    model, processor = parakeet()
    found = km.explain(model, noise(2), processor=processor, rate=RATE)
    ids = model.generate(**processor(noise(2), sampling_rate=RATE))
    words = processor.tokenizer.decode(ids[0]).split()
    assert found.answer.split() == words
    assert found.matrix.shape[0] == len(words) > 1
