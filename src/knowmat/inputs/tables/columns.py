"""Which of a table's columns go to the model, and which is the label."""

from collections.abc import Sequence
from itertools import zip_longest

from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.inputs.tables.cells import looks_numeric

LABELS = ("label", "labels", "target", "class", "y")
IDS = ("id", "index", "name", "unnamed: 0")


def features_and_label(
    place: object, header: list[str] | None, columns: list[list[str]], chosen: str | int | None
) -> tuple[tuple[int, ...], int | None]:
    """The positions of the features, and of the label.

    Args:
        columns: the first cells of each column.
        chosen: the value of --label.
    """
    names = [name.lower() for name in header or ()] + [""] * len(columns)
    filled = [i for i, cells in enumerate(columns) if names[i] or any(cells)]
    numeric = {i for i in filled if any(map(looks_numeric, columns[i]))}
    labels = [i for i in filled if names[i] in LABELS and (names[i] != "y" or "x" not in names)]
    if chosen is None:
        label = _only_label(place, header or [], columns, labels, numeric)
    else:
        label = _chosen_label(place, header, len(columns), str(chosen))
        labels = [i for i in labels if i not in numeric]
    ids = [i for i in filled if names[i] in IDS or (header and i == 0 and not names[i])]
    features = tuple(i for i in filled if i not in (label, *labels, *ids))
    for i in features:
        if header and i >= len(header):
            raise InvalidInput(
                f"The header of {place} names {len(header)} columns, but its rows have "
                f"{len(columns)}. Name every column, and put quotes round numbers with a decimal "
                "comma."
            )
        if i not in numeric:
            raise InvalidInput(
                f"Column {repr(header[i]) if header else i + 1} of {place} holds no numbers, but "
                f"{next(filter(None, columns[i]), '')[:40]!r}. Encode it as the model expects, "
                "name it with --label, or head it 'id' to keep it from the model."
            )
    if not features:
        raise InvalidInput(f"{place} has labels or ids but no features. Add their columns.")
    return features, label


def _only_label(
    place: object, header: list[str], columns: list[list[str]], labels: list[int], numeric: set[int]
) -> int | None:
    """The label among the columns that are headed like one. The others must only repeat it."""
    if not labels:
        return None
    label = next((i for i in labels if i in numeric), labels[0])
    classes = len(set(columns[label]))
    for other in labels:
        pairs = set(zip(columns[label], columns[other], strict=True))
        one_to_one = len(pairs) == classes == len(set(columns[other])) < len(columns[label])
        names_the_classes = one_to_one and other not in numeric
        if columns[other] != columns[label] and any(columns[other]) and not names_the_classes:
            raise InvalidInput(
                f"In {place}, {' and '.join(repr(header[i]) for i in labels)} could each be the "
                "label. Choose with --label COLUMN (label= in Python); any other that holds "
                "numbers then goes to the model."
            )
    return label


def _chosen_label(place: object, header: list[str] | None, width: int, chosen: str) -> int | None:
    names, wanted = header or [], " ".join(chosen.split())
    found = [i for i, name in enumerate(names) if name == wanted]
    found = found or [i for i, name in enumerate(names) if name.casefold() == wanted.casefold()]
    if len(found) > 1:
        raise InvalidInput(f"{place} has several columns named {chosen!r}. Give --label a number.")
    if found:
        return found[0]
    if wanted.lower() == "none":
        return None
    if wanted.isdecimal() and 1 <= int(wanted) <= width:
        return int(wanted) - 1
    shown = ", ".join(names if len(names) <= 12 else [*names[:6], "...", *names[-6:]])
    raise InvalidInput(
        f"{place} has no column {chosen!r}. Give --label {f'one of {shown}; ' if names else ''}"
        f"a column's number, from 1 to {width}; or 'none'."
    )


def check_columns(rows: Sequence[Sample], name: str, columns: Sequence[str]) -> None:
    """Refuse a table whose header differs from that of the row `name`: a model goes by position."""
    first_of_each_table = {id(row.columns): row for row in reversed(rows)}
    for row in first_of_each_table.values():
        pairs = zip_longest(row.columns or columns, columns, fillvalue="")
        for number, pair in enumerate(pairs, 1):
            if pair[0].casefold() != pair[1].casefold():
                new, old = (repr(column) if column else "absent" for column in pair)
                raise InvalidInput(
                    f"Feature {number} is {new} in {row.name} and {old} in {name}. Columns go to "
                    "the model by position, so give every table the same ones, in the same order."
                )
