import numpy as np
import pytest

import knowmat as km
from knowmat.inputs import open_inputs

soundfile = pytest.importorskip("soundfile")
RATE = 16_000
TONE = 0.5 * np.sin(np.arange(RATE) / 10)


def read(path):
    return open_inputs(path)[0].read()


def of_unknown_length(path, wave, rate):
    """A FLAC file as an encoder writes it to a pipe, with zero for the count of samples."""
    soundfile.write(path, wave, rate)
    data = bytearray(path.read_bytes())
    data[21:26] = bytes([data[21] & 0xF0, 0, 0, 0, 0])
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp3", {}),
        ("a.OGG", {}),
        ("a.opus", {"format": "OGG", "subtype": "OPUS"}),
        ("a.aiff", {}),
    ],
)
def test_a_compressed_sound_is_the_sound(tmp_path, name, options):
    soundfile.write(tmp_path / name, np.stack([TONE, TONE], 1), RATE, **options)
    content = read(tmp_path)
    assert (content.rate, len(content.data)) == (RATE, len(TONE))
    assert np.corrcoef(content.data, TONE)[0, 1] > 0.99


def test_a_flac_of_unknown_length_is_read_up_to_the_limit(tmp_path):
    content = read(of_unknown_length(tmp_path / "a.flac", TONE, RATE))
    np.testing.assert_allclose(content.data, TONE, atol=2**-15)
    with pytest.raises(km.TooLarge, match="limit for a sound is 30"):
        read(of_unknown_length(tmp_path / "long.flac", np.zeros(30_001), 1000))


def test_an_mp3_is_not_cut_where_its_estimated_length_ends(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, RATE // 2)
    soundfile.write(path := tmp_path / "a.mp3", np.concatenate([noise, *[TONE] * 3]), RATE)
    path.write_bytes(path.read_bytes().replace(b"Xing", bytes(4)))
    with pytest.raises(km.InvalidInput, match="does not state its whole length"):
        read(path)


def test_a_sound_in_another_format_is_not_taken_for_a_picture(tmp_path):
    (tmp_path / "memo.m4a").write_bytes(b"\0\0\0 ftypM4A ")
    with pytest.raises(km.InvalidInput, match="Convert its sound to WAV"):
        read(tmp_path / "memo.m4a")
