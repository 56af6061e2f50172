"""Reading finished inputs again on resume, to see what has changed in them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from knowmat.core.attempts import Failure, attempt
from knowmat.core.errors import StoreError, warn
from knowmat.core.sample import Label, Sample
from knowmat.store.index import Index, Item
from knowmat.store.matrix_file import provenance_of

_ROW = re.compile(r"(.+)(\[\d+\]|:\d+)")


@dataclass
class Changes:
    """By name: the labels that differ from the store's, and why an input is no longer readable."""

    labels: dict[str, Label | None] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)


def reread(index: Index, samples: Iterable[Sample], finished: Mapping[str, Item]) -> Changes:
    """What has changed in the finished inputs. Other content under a finished name is refused."""
    stored = _stored_labels(index) | index.labels
    changes, changed = Changes(), []
    for sample in (sample for sample in samples if sample.name in stored):
        now = attempt(_digest_and_label, sample)
        if isinstance(now, Failure):
            if sample.name in finished:
                kept = "The store keeps the matrix of what it held before."
                changes.unreadable[sample.name] = f"{now.reason} {kept}"
            continue
        digest, label = now
        if sample.name in finished and digest != finished[sample.name].digest:
            changed.append(sample.name)
        # A picture's label comes from its folders, which this run may not have been shown.
        if label != stored[sample.name] and (label is not None or sample.file is None):
            changes.labels[sample.name] = label
    if changed:
        others = f" (and so for {len(changed) - 1:,} more)" if len(changed) > 1 else ""
        raise StoreError(
            f"{index.folder} holds a matrix named {changed[0]!r}, made from an input with other "
            f"content{others}. Nothing was overwritten. Choose another folder, or rename the "
            "input. A Dataset must give the same item each time: no shuffling and no random "
            "transforms."
        )
    return changes


def warn_of_lost_rows(index: Index, samples: Sequence[Sample], finished: Iterable[str]) -> None:
    """Say so if the store holds rows or lines that the files of this run no longer have."""
    names = {sample.name for sample in samples}
    files = set(map(_file_of, names)) - {None}
    if lost := [name for name in finished if name not in names and _file_of(name) in files]:
        others = f" (and {len(lost) - 1:,} more)" if len(lost) > 1 else ""
        warn(
            f"{index.folder} holds a matrix for {lost[0]!r}{others}, which is now empty or gone "
            "from its file. To be rid of it, compute into another folder."
        )


def _file_of(name: str) -> str | None:
    row = _ROW.fullmatch(name)
    return row[1] if row else None


def _digest_and_label(sample: Sample) -> tuple[str, Label | None]:
    if sample.file is not None:
        return sample.digest(), sample.label
    content = sample.read()
    label = content.label if sample.label is None else sample.label
    return replace(sample, read=lambda: content).digest(), label


def _stored_labels(index: Index) -> dict[str, Label | None]:
    labels = {}
    for name in index.present():
        if name in index.files:
            file = index.open(name)
            for number, item in enumerate(index.files[name]):
                labels[item.name] = provenance_of(file, number).get("label")
    return labels
