"""Sounds in WAV and FLAC files, read through soundfile."""

from functools import partial
from pathlib import Path

import torch

from knowmat.core.errors import InvalidInput, KnowmatError, TooLarge
from knowmat.core.sample import Content, Sample, unreadable
from knowmat.inputs.reading import Reading

DESCRIPTION = "sounds (.wav, .flac)"
ITEM_TYPES = ()
SUFFIXES = frozenset({".wav", ".flac"})
MAX_SECONDS = 30


def from_file(path: Path, name: str, reading: Reading) -> list[Sample]:
    return [Sample(name, partial(_read, path), file=path)]


def check_length(samples: int, rate: int, name: object) -> None:
    if samples > MAX_SECONDS * rate:
        raise TooLarge(
            f"{name} lasts {samples / rate:.1f} seconds, and the limit for a sound is "
            f"{MAX_SECONDS}. Cut it."
        )


def _read(path: Path) -> Content:
    """The mean of the channels."""
    try:
        import soundfile
    except ImportError:
        raise KnowmatError(f"{path} needs soundfile. Run: pip install soundfile") from None
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            check_length(file.frames, file.samplerate, path)
            wave, rate = (
                torch.from_numpy(file.read(dtype="float32", always_2d=True)),
                file.samplerate,
            )
    except OSError as error:
        raise unreadable(path, error) from None
    except soundfile.SoundFileError:
        raise InvalidInput(
            f"Cannot read {path}: it is damaged, or is not a sound. Save it again as WAV or FLAC."
        ) from None
    if not len(wave) or not wave.isfinite().all():
        raise InvalidInput(f"{path} is empty, or holds NaN or infinity. Record or export it again.")
    return Content(wave.mean(1), rate=rate)
