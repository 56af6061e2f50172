"""`knowmat.json`: the settings that every result in a folder was made with."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from knowmat.core.about import MANIFEST_NAME
from knowmat.core.atomic import replacing
from knowmat.core.errors import StoreError
from knowmat.core.hashing import digest
from knowmat.store import format_1
from knowmat.store.tensor_file import VERSION, TensorFile, check_version


@dataclass(frozen=True)
class Manifest:
    """What a folder holds ("matrices", or a study's name) and the settings, as JSON values.

    Attributes:
        settings: with today's name for the rule, whatever the format.
        version: the format that the folder was begun in, which it keeps when it is resumed.
    """

    kind: str
    settings: Mapping[str, Any]
    version: int = VERSION

    @property
    def identity(self) -> str:
        """The manifest's checksum. Each result carries it, so it cannot pass for another run's."""
        named = [self.kind, _as_read(self._written)]
        return digest(named if self.version == 1 else [*named, self.version])

    @property
    def _written(self) -> Mapping[str, Any]:
        return format_1.as_written(self.kind, self.settings) if self.version == 1 else self.settings

    @staticmethod
    def read(folder: Path) -> "Manifest | None":
        """The folder's manifest, or None if it has none."""
        path = folder / MANIFEST_NAME
        try:
            fields = json.loads(path.read_bytes())
            version = fields["knowmat_format"]
            check_version(version, path)
            kind, settings = fields["kind"], fields["settings"]
            if version == 1:
                settings = format_1.as_meant(kind, settings)
            manifest = Manifest(kind, settings, version)
            if manifest.identity == fields["checksum"] and version >= 1:
                return manifest
        except FileNotFoundError:
            return None
        except NotADirectoryError:
            raise StoreError(f"{folder} is a file, or lies in one. Name a folder.") from None
        except OSError as error:
            raise StoreError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except (ValueError, KeyError, TypeError):
            pass
        raise StoreError(
            f"{path} is damaged or has been edited. Delete it and repeat the command that made "
            "the folder; finished results are kept."
        )

    def check(self, folder: Path) -> None:
        """Refuse a folder that holds another run, naming what differs."""
        held = Manifest.read(folder)
        if held is None or held.identity == self.identity:
            return
        if held.kind != self.kind:
            differences = [f"it holds {held.kind}, not {self.kind}"]
        else:
            differences = list(_differences(held.settings, _as_read(self.settings), ""))
            if held.version != self.version:
                differences.append(f"it has format {held.version}, not {self.version}")
        raise StoreError(
            f"{folder} holds the results of another run: {'; '.join(differences[:8])}. Nothing "
            "was overwritten. Choose another folder, or resume with the earlier settings."
        )

    def claim(self, folder: Path) -> None:
        """Make the folder this run's. Of runs that start together, the first wins."""
        if not (folder / MANIFEST_NAME).exists():
            fields = {
                "knowmat_format": self.version,
                "kind": self.kind,
                "settings": self._written,
                "checksum": self.identity,
            }
            with replacing(folder / MANIFEST_NAME, keep_existing=True) as file:
                file.write(json.dumps(fields, indent=1).encode() + b"\n")
        self.check(folder)


def format_of(*folders: Path) -> int:
    """The format of the first of these folders that has been begun, or else today's."""
    for folder in folders:
        if manifest := Manifest.read(folder):
            return manifest.version
        # A damaged manifest may have been deleted. The results of its run are still there, and
        # the oldest is from the release that began it.
        versions = set()
        for path in chain(folder.glob("matrices/*.safetensors"), folder.glob("tasks/*")):
            with suppress(StoreError):
                file = TensorFile(path, None, "")
                if "run" in file.content and "failure" not in file.content:
                    versions.add(file.version)
        if versions:
            return min(versions)
    return VERSION


def foreign(path: Path) -> StoreError:
    return StoreError(
        f"{path} was made by a run with other settings. Nothing was overwritten. Move it out of "
        "the folder, or choose another folder."
    )


def _as_read(settings: Mapping[str, Any]) -> Any:
    return json.loads(json.dumps(settings))


def _differences(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{name} {key}".strip())
    elif digest(old) != digest(new):
        name = "weights, or the model's code" if name == "weights" else name
        yield f"{name}: was {_brief(old)}, now {_brief(new)}"


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:80]} ... {text[-35:]}"
