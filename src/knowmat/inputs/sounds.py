"""Sounds in WAV, FLAC, MP3, OGG and AIFF files, read through soundfile."""

from functools import partial
from pathlib import Path

import torch

from knowmat.core.errors import InvalidInput, KnowmatError, TooLarge
from knowmat.core.sample import Content, Sample, unreadable
from knowmat.inputs.reading import Reading

DESCRIPTION = "sounds (.wav, .flac, .mp3, .ogg)"
ITEM_TYPES = ()
SUFFIXES = frozenset(
    {".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc", ".au"}
    | {".caf", ".w64"}
)
OTHER_SUFFIXES = frozenset({".m4a", ".aac", ".wma", ".amr", ".mp4", ".webm"})
MAX_SECONDS = 30
_UNKNOWN_LENGTH = 2**63 - 1
_LONGEST_MP3_FRAME = 1441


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

    class Stream(soundfile.SoundFile):
        def seekable(self) -> bool:
            return False  # Or soundfile seeks after it reads, which fails if the length is unknown.

    try:
        with path.open("rb") as stream, Stream(stream) as file:
            rate, most = file.samplerate, MAX_SECONDS * file.samplerate
            # A stream's header has no length, and an MP3's may be an estimate.
            if file.frames != _UNKNOWN_LENGTH and file.format != "MP3":
                check_length(file.frames, rate, path)
            wave = torch.from_numpy(file.read(min(file.frames, most + 1), "float32", True))
            unread = stream.read(_LONGEST_MP3_FRAME + 1) if file.format == "MP3" else b""
    except OSError as error:
        raise unreadable(path, error) from None
    except soundfile.SoundFileError:
        raise InvalidInput(
            f"Cannot read {path}: it is damaged, or is not a sound. Save it again as WAV or FLAC."
        ) from None
    if len(wave) > most:
        raise TooLarge(
            f"{path} is too long: the limit for a sound is {MAX_SECONDS} seconds. Cut it."
        )
    if len(unread) > _LONGEST_MP3_FRAME and unread[0] == 0xFF:
        raise InvalidInput(
            f"{path} does not state its whole length, and only {len(wave) / rate:.1f} seconds of "
            "it can be read. Save it again as WAV or FLAC."
        )
    if not len(wave) or not wave.isfinite().all():
        raise InvalidInput(f"{path} is empty, or holds NaN or infinity. Record or export it again.")
    return Content(wave.mean(1), rate=rate)
