"""Which of a table's columns go to the model, and which is the label."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from knowmat.core.errors import InvalidInput, warn
from knowmat.core.sample import Sample
from knowmat.inputs.reading import Columns, Reading
from knowmat.inputs.tables.cells import MISSING, TRUTH, looks_numeric, trimmed

LABELS = ("label", "labels", "target", "class", "y")
IDS = ("id", "index", "name", "unnamed: 0")
_REMARKS = re.compile(
    r"(\b|_)(remarks?|notes?|comments?|description|memo|bemerkung(en)?|kommentare?|remarques?"
    r"|commentaires?|observaciones|notas|примечание|备注|備考)(\b|_)"
)
_CHOOSE = "--features or --ignore (features= or ignore= in Python)"


def features_and_label(
    place: object, header: list[str] | None, columns: list[list[str]], reading: Reading
) -> tuple[tuple[int, ...], int | None]:
    """The positions of the features, and of the label. `columns` has the first cells of each."""
    names = [name.lower() for name in header or ()] + [""] * len(columns)
    chosen, ignored = (
        _listed(place, header or [], len(columns), given, flag)
        for given, flag in ((reading.features, "--features"), (reading.ignore, "--ignore"))
    )
    filled = [i for i, cells in enumerate(columns) if names[i] or any(cells)]
    numeric = {i for i in filled if any(map(looks_numeric, columns[i]))}
    free = sorted(set(filled) - {*chosen, *ignored})
    labels = [i for i in free if names[i] in LABELS and (names[i] != "y" or "x" not in names)]
    if reading.label is None:
        label = _only_label(place, header or [], columns, labels, numeric)
    else:
        label = _chosen_label(place, header or [], len(columns), str(reading.label))
        labels = [i for i in labels if i not in numeric]
    if label is not None and label in chosen:
        raise InvalidInput(f"--label and --features both name {reading.label!r}. Drop one.")

    rest = [] if chosen else [i for i in free if i not in (label, *labels)]
    ids = [i for i in rest if names[i] in IDS or (header and i == 0 and not names[i])]
    remarks = [i for i in rest if _REMARKS.search(names[i]) and _is_prose(columns[i])]
    features = tuple(i for i in chosen or rest if i not in (*ids, *remarks, *ignored))
    _check_features(place, header, columns, features, numeric)

    # Whole numbers under "id", or under pandas' unnamed index, can hardly be anything else.
    doubtful = [
        i
        for i in ids
        if i in numeric
        and (names[i] in ("index", "name") or re.search(r"\d[.,]\d*[1-9]", " ".join(columns[i])))
    ]
    if left := [_shown(header, i) for i in sorted(doubtful + remarks)]:
        warn(
            f"In {place}, the model does not get column {' or '.join(left)}. Choose with {_CHOOSE}."
        )
    if reading.label is None and label in numeric and names[label] == "y" and not chosen:
        warn(
            f"In {place}, column {_shown(header, label)} is taken for the label, and the model "
            "does not get it. Give --label y if so, and --label none if not (label= in Python)."
        )
    return features, label


def _is_prose(cells: list[str]) -> bool:
    """A column "comments" may count them, and a French "note" is a grade."""
    filled = [cell for cell in cells if cell and cell not in MISSING]
    return 2 * sum(map(looks_numeric, filled)) <= len(filled)


def _shown(header: list[str] | None, position: int) -> str:
    name = "".join((header or [])[position : position + 1])
    return repr(name) if name else str(position + 1)


def _check_features(
    place: object,
    header: list[str] | None,
    columns: list[list[str]],
    features: tuple[int, ...],
    numeric: set[int],
) -> None:
    for i in features:
        if header and i >= len(header):
            raise InvalidInput(
                f"The header of {place} names {len(header)} columns, but its rows have "
                f"{len(columns)}. Name every column, and put quotes round numbers with a decimal "
                "comma."
            )
        if i not in numeric and not any(cell.lower() in TRUTH for cell in columns[i]):
            raise InvalidInput(
                f"Column {_shown(header, i)} of {place} holds no numbers, but "
                f"{next(filter(None, columns[i]), '')[:40]!r}. Encode it as the model expects, "
                f"name it with --label, or leave it out with --ignore {_shown(header, i)} "
                "(ignore= in Python)."
            )
    if not features:
        raise InvalidInput(
            f"{place} has labels or ids but no features. Add their columns, or name them with "
            "--features."
        )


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


def _chosen_label(place: object, header: list[str], width: int, chosen: str) -> int | None:
    found = _position(place, header, width, chosen, "--label")
    if found is None and chosen.strip().lower() != "none":
        raise _no_column(place, header, width, chosen, "--label", "'none'")
    return found


def _listed(
    place: object, header: list[str], width: int, given: Columns | None, flag: str
) -> list[int]:
    """The positions of the columns that the value of `flag` names."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    positions: list[int] = []
    for item in (str(item) for item in items if item is not None):
        span = re.fullmatch(r" *(\d+)-(\d+) *", item)
        if (found := _position(place, header, width, item, flag)) is not None:
            positions.append(found)
        elif span and 1 <= int(span[1]) <= int(span[2]) <= width:
            positions += range(int(span[1]) - 1, int(span[2]))
        elif "," in item:
            positions += _listed(place, header, width, item.split(","), flag)
        else:
            raise _no_column(place, header, width, item, flag, "a range, such as 1-2")
    return positions


def _position(place: object, header: list[str], width: int, chosen: str, flag: str) -> int | None:
    wanted = "".join(trimmed([chosen]))
    found = [i for i, name in enumerate(header) if name == wanted]
    found = found or [i for i, name in enumerate(header) if name.casefold() == wanted.casefold()]
    if len(found) > 1:
        raise InvalidInput(f"{place} has several columns named {chosen!r}. Give {flag} a number.")
    if found:
        return found[0]
    return int(wanted) - 1 if wanted.isdecimal() and 1 <= int(wanted) <= width else None


def _no_column(
    place: object, header: list[str], width: int, chosen: str, flag: str, other: str
) -> InvalidInput:
    shown = ", ".join(header if len(header) <= 12 else [*header[:6], "...", *header[-6:]])
    return InvalidInput(
        f"{place} has no column {chosen!r}. Give {flag} {f'one of {shown}; ' if header else ''}"
        f"a column's number, from 1 to {width}; or {other}."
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
                    "the model by position, so give every table the same ones, in the same order, "
                    "or name them with --features."
                )
