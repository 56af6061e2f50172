"""What a matrix knows beside its numbers. `provenance` is these records as JSON values."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from knowmat.core.classes import Outputs
from knowmat.core.given import Part, main_parts

Sums = Mapping[str, Sequence[int]]
"""The columns of each of a table's features that has several."""


@dataclass(frozen=True)
class Grouping:
    """How the columns were summed before they were stored.

    Attributes:
        by: "pixel", "patch", "token" or "labels".
        shape: that of the input before the sums.
        labels: a digest of the user's own labels.
        baseline: a digest of the baseline, which sums do not keep.
        background: that baseline was several inputs.
    """

    by: str
    shape: tuple[int, ...]
    patch: int | None = None
    labels: str | None = None
    baseline: str | None = None
    background: bool | None = None


@dataclass(frozen=True)
class Columns:
    """What the input columns stand for.

    Attributes:
        inputs: each input that has columns. Empty where the model took one real tensor.
        tokens, names: of that one tensor's tokens, or of its entries.
        rate: for a sound, how many of that tensor's entries make a second.
        preprocessing: how an image became the input.
        one_hot: the columns that encode a category, where a whole table has shown which do. Empty
            keeps all apart. With None, only the input and its baseline can tell.
    """

    inputs: tuple[Part, ...] = ()
    tokens: tuple[str, ...] | None = None
    names: tuple[str, ...] | None = None
    rate: float | None = None
    preprocessing: Mapping[str, Any] | None = None
    groups: Grouping | None = None
    one_hot: Sums | None = None

    @property
    def labels(self) -> tuple[str, ...] | None:
        """`tokens` or `names`. A table's stored sums keep its header, which does not name them."""
        if self.tokens is not None:
            return self.tokens
        return None if self.groups and not self.inputs else self.names

    def given(self, shape: Sequence[int]) -> list[Part]:
        """The inputs that the model was given, for a matrix whose `input` has this shape."""
        return list(self.inputs) or self._as_one(shape)

    def mapped(self, shape: Sequence[int]) -> list[Part]:
        """Those of them that have a heat map, in the order of `Inside.maps`."""
        return main_parts(self.given(shape))

    def parts(self, shape: Sequence[int]) -> list[Part]:
        """As `given`, but columns that were stored as sums count as one input."""
        return self.given(shape) if self.groups is None else self._as_one(shape)

    def _as_one(self, shape: Sequence[int]) -> list[Part]:
        return [Part(0, tuple(shape), labels=self.labels, rate=self.rate)]


@dataclass(frozen=True)
class Readout:
    """How the outputs were read from the model.

    Attributes:
        at: the position that `matrix` was given.
        centred: the logits are less their mean over the vocabulary.
        answer: what the model wrote or heard, where each output is one of its tokens or words.
        position: where in an answer the one explained token stands.
        cut_after: how many tokens the answer has, if it was stopped before its end.
        note: a remark for a heading.
        baseline: what they are measured from, in words such as "a blurred copy".
    """

    at: int | tuple[int, ...] | None = None
    centred: bool | None = None
    answer: str | None = None
    position: int | None = None
    cut_after: int | None = None
    note: str | None = None
    baseline: str | None = None


@dataclass(frozen=True)
class Origin:
    """Which model and which sample.

    Attributes:
        name, label: the sample's, and its true class.
        defaults: sentences on what the user left unsaid about the model.
        between: the two layers of `KnowledgeMatrix.between`.
        half: the entries were stored in half precision.
    """

    model: str | None = None
    fingerprint: str | None = None
    name: str | None = None
    label: int | float | str | None = None
    defaults: tuple[str, ...] | None = None
    between: tuple[str | None, ...] | None = None
    half: bool | None = None


@dataclass(frozen=True)
class About:
    """All the records of one matrix. `extra` holds what a user has added to its provenance."""

    columns: Columns = field(default_factory=Columns)
    outputs: Outputs = field(default_factory=Outputs)
    readout: Readout = field(default_factory=Readout)
    origin: Origin = field(default_factory=Origin)
    extra: Mapping[str, Any] = field(default_factory=dict)

    def __or__(self, other: "About") -> "About":
        """These records, with whatever `other` knows in place of their own."""
        return About(
            replace(self.columns, **_known(other.columns)),
            replace(self.outputs, **_known(other.outputs)),
            replace(self.readout, **_known(other.readout)),
            replace(self.origin, **_known(other.origin)),
            {**self.extra, **other.extra},
        )

    def provenance(self) -> dict[str, Any]:
        columns, outputs = self.columns, self.outputs
        found = _known(self.origin) | _known(self.readout) | _known(columns)
        if columns.names is not None:
            found["columns"] = found.pop("names")
        if columns.inputs:
            found["inputs"] = [_with_lists(asdict(part)) for part in columns.inputs]
        if columns.groups:
            found["groups"] = _with_lists(_known(columns.groups))
        if columns.one_hot:
            found["one_hot"] = _with_lists(columns.one_hot)
        if outputs.shape:
            found["output_shape"] = outputs.shape
        if outputs.names or (columns.preprocessing and "class_names" not in self.extra):
            found["class_names"] = {str(index): name for index, name in outputs.named().items()}
        return dict(self.extra) | _with_lists(found)

    @staticmethod
    def of(provenance: Mapping[str, Any]) -> "About":
        """A user may have put anything under any key. What is no field's value stays in `extra`."""
        extra, given = dict(provenance), _with_tuples(provenance)

        def field_of(key: str, read: Callable[[Any], Any] = lambda value: value) -> Any:
            if given.get(key) is None or (isinstance(given[key], tuple) and not given[key]):
                return None
            try:
                value = read(given[key])
            except (AttributeError, TypeError, ValueError):
                return None
            del extra[key]
            return value

        columns = Columns(
            inputs=field_of("inputs", lambda v: tuple(Part(**_with_tuples(p)) for p in v)) or (),
            tokens=field_of("tokens"),
            names=field_of("columns"),
            rate=field_of("rate"),
            preprocessing=field_of("preprocessing"),
            groups=field_of("groups", lambda v: Grouping(**_with_tuples(v))),
            one_hot=field_of("one_hot", _sums),
        )
        names = field_of("class_names", lambda v: {int(index): name for index, name in v.items()})
        outputs = Outputs(
            field_of("output_shape", lambda v: tuple(map(operator.index, v))) or (), names or {}
        )
        readout = Readout(**{f.name: field_of(f.name) for f in fields(Readout)})
        origin = Origin(**{f.name: field_of(f.name) for f in fields(Origin)})
        return About(columns, outputs, readout, origin, extra)


def _sums(given: Mapping[str, Any]) -> Sums:
    return {name: tuple(map(operator.index, own)) for name, own in given.items()}


def _known(record: Any) -> dict[str, Any]:
    """The fields that have been set."""
    values = vars(record).items()
    return {k: v for k, v in values if v is not None and not (isinstance(v, tuple) and not v)}


def _with_lists(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}


def _with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
