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
    inputs, bodies, heads = map(file.kinds, ("input", "body", "head"))
    for number in numbers:
        record = records[number]
        own = record["provenance"]
        rest: Any = None
        if not own.keys() <= _OF_THE_SAMPLE:
            rest = repr([item for item in own.items() if item[0] not in _OF_THE_SAMPLE])
        shapes = inputs[number], bodies[number], number if number in heads else None
        kinds[shapes, rest, record["rule"], record.get("baseline")].append(number)
    found: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for kind, alike in enumerate(kinds.values()):
        [classes] = file.read_stacks(alike, ["classes"])
        if (classes == classes[0]).all():
            found[kind,] = alike
            continue
        for number, rows in zip(alike, classes.tolist(), strict=True):
            found[kind, *rows].append(number)
    return list(found.values())


def _read(file: TensorFile, numbers: list[int], first: KnowledgeMatrix, places: list[int]) -> Stack:
    names = ["input", "bias", "body", *(["scale"] if f"{numbers[0]}.scale" in file else [])]
    inputs, biases, bodies, *scales = file.read_stacks(numbers, names)
    slopes = bodies.to(biases.dtype) * scales[0][:, :, None] if scales else bodies
    return Stack(first, places, inputs, (slopes, biases))
