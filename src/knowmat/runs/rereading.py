"""Reading finished inputs again on resume, to see what has changed in them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from knowmat.core.attempts import Failure, attempt
from knowmat.core.errors import StoreError, warn
from knowmat.core.hashing import digest_array
from knowmat.core.memory import without_collections
from knowmat.core.sample import Label, Sample
from knowmat.store.index import Index, Item

_ROW = re.compile(r"(.+)(\[\d+\]|:\d+)")


def reread(
    index: Index, samples: Iterable[Sample], finished: Mapping[str, Item]
) -> tuple[dict[str, Label | None], dict[str, str]]:
    """By name: the labels that differ from the store's, and why an input is no longer readable.

    Other content under a finished name is refused.
    """
    stored = _stored_labels(index)
    labels, unreadable, changed = {}, {}, []
    for sample in (sample for sample in samples if sample.name in stored):
        now = attempt(_digest_and_label, sample, finished.get(sample.name))
        if isinstance(now, Failure):
            if sample.name in finished:
                kept = "The store keeps the matrix of what it held before."
                unreadable[sample.name] = f"{now.reason} {kept}"
            continue
        digest, label = now
        if sample.name in finished and digest != finished[sample.name].digest:
            changed.append(sample.name)
        # A picture's label comes from its folders, which this run may not have been shown.
        if label != stored[sample.name] and (label is not None or sample.file is None):
            labels[sample.name] = label
    if changed:
        others = f" (and so for {len(changed) - 1:,} more)" if len(changed) > 1 else ""
        raise StoreError(
            f"{index.folder} holds a matrix named {changed[0]!r}, made from an input with other "
            f"content{others}. Nothing was overwritten. Choose another folder, or rename the "
            "input. A Dataset must give the same item each time: no shuffling and no random "
            "transforms."
        )
    return labels, unreadable


def warn_of_lost_rows(index: Index, samples: Sequence[Sample], finished: Iterable[str]) -> None:
    """Say so if the store holds rows or lines that the files of this run no longer have."""
    names = {sample.name for sample in samples}
    gone = [name for name in finished if name not in names]
    files = set(map(_file_of, names if gone else ())) - {None}
    if lost := [name for name in gone if _file_of(name) in files]:
        others = f" (and {len(lost) - 1:,} more)" if len(lost) > 1 else ""
        warn(
            f"{index.folder} holds a matrix for {lost[0]!r}{others}, which is now empty or gone "
            "from its file. To be rid of it, compute into another folder."
        )


@without_collections()
def _stored_labels(index: Index) -> dict[str, Label | None]:
    labels = {}
    for name in index.present():
        if items := index.files.get(name):
            content = index.open(name).content
            shared = content["provenance"].get("label")
            for item, record in zip(items, content["matrices"], strict=True):
                labels[item.name] = record["provenance"].get("label", shared)
    return labels | index.labels


def _file_of(name: str) -> str | None:
    row = _ROW.fullmatch(name)
    return row[1] if row else None


def _digest_and_label(sample: Sample, done: Item | None) -> tuple[str, Label | None]:
    # Numbers that are those of a finished input passed every check then.
    if done and (numbers := sample.numbers()) is not None and digest_array(numbers) == done.digest:
        return done.digest, sample.label
    if sample.file is not None:
        return sample.digest(), sample.label
    content = sample.read()
    label = content.label if sample.label is None else sample.label
    return replace(sample, read=lambda: content).digest(), label
