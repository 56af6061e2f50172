"""A store's matrices as stacks, read a file at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.stack import Stack
from knowmat.store.tensor_file import TensorFile

_OF_THE_SAMPLE = frozenset({"name", "label"})


class Stacks:
    """They are read anew each time they are gone through. The first holds the first matrix.

    Args:
        places: for each name, in order, its file and its number there.
    """

    def __init__(
        self,
        matrices: Mapping[str, KnowledgeMatrix],
        places: Mapping[str, tuple[int, str, int]],
        open_file: Callable[[str], TensorFile],
    ) -> None:
        self._matrices, self._names, self._open = matrices, list(places), open_file
        self._files: dict[str, dict[int, int]] = defaultdict(dict)
        for place, (_, file, number) in enumerate(places.values()):
            self._files[file][number] = place

    def __iter__(self) -> Iterator[Stack]:
        for name, places in self._files.items():
            file = self._open(name)
            for numbers in _alike(file, list(places)):
                own = [places[number] for number in numbers]
                first = self._matrices[self._names[own[0]]]
                yield _read(file, numbers, first, own) if own[1:] else Stack.of(first, own[0])


def _alike(file: TensorFile, numbers: list[int]) -> list[list[int]]:
    """The sets of matrices that make a stack."""
    records, kinds = file.content["matrices"], defaultdict(list)
    for number in numbers:
        specs = file.spec(f"{number}.input"), file.spec(f"{number}.body")
        record = records[number]
        own = record["provenance"]
        rest: Any = None
        if not own.keys() <= _OF_THE_SAMPLE:
            rest = repr([item for item in own.items() if item[0] not in _OF_THE_SAMPLE])
        factored = number if f"{number}.head" in file else None
        kinds[specs, rest, factored, record["rule"], record.get("baseline")].append(number)
    found = defaultdict(list)
    for kind, alike in enumerate(kinds.values()):
        classes = file.read_stacks(alike, ["classes"])["classes"].tolist()
        for number, rows in zip(alike, classes, strict=True):
            found[kind, *rows].append(number)
    return list(found.values())


def _read(file: TensorFile, numbers: list[int], first: KnowledgeMatrix, places: list[int]) -> Stack:
    is_half = f"{numbers[0]}.scale" in file
    tensors = file.read_stacks(numbers, ["input", "bias", "body", *["scale"] * is_half])
    slopes = tensors["body"].to(tensors["bias"].dtype)
    if is_half:
        slopes *= tensors["scale"][:, :, None]
    return Stack(first, places, tensors["input"], (slopes, tensors["bias"]))
