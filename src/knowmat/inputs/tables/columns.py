"""Which of a table's columns go to the model, and which is the label."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from knowmat.core.errors import InvalidInput, warn
from knowmat.core.sample import Sample
from knowmat.inputs.reading import Columns, Reading
from knowmat.inputs.tables.cells import MISSING, TRUTH, looks_numeric, plain

LABELS = ("label", "labels", "target", "class", "y")
IDS = ("id", "index", "name", "unnamed: 0")
_REMARKS = re.compile(
    r"(\b|_)(remarks?|notes?|comments?|description|memo|bemerkung(en)?|kommentare?|remarques?"
    r"|commentaires?|observaciones|notas|примечание|备注|備考)(\b|_)"
)


def features_and_label(
    place: object, header: list[str] | None, columns: list[list[str]], reading: Reading
) -> tuple[tuple[int, ...], int | None]:
    """The positions of the features, and of the label. `columns` has the first cells of each."""
    titles = [*(header or ()), *[""] * len(columns)][: len(columns)]
    names = [title.lower() for title in titles]
    shown = [repr(title) if title else str(n) for n, title in enumerate(titles, 1)]
    chosen = _positions(place, titles, reading.features, "--features")
    ignored = _positions(place, titles, reading.ignore, "--ignore")
    filled = [i for i, cells in enumerate(columns) if names[i] or any(cells)]
    numeric = {i for i in filled if any(map(looks_numeric, columns[i]))}
    free = sorted(set(filled) - {*chosen, *ignored})

    labels = [i for i in free if names[i] in LABELS and (names[i] != "y" or "x" not in names)]
    label = min(labels, key=lambda i: i not in numeric, default=None)
    if reading.label is not None:
        label = min(_positions(place, titles, str(reading.label), "--label"), default=None)
        labels = [i for i in labels if i not in numeric]
    elif label is not None and not all(_repeats(columns[i], columns[label]) for i in labels):
        raise InvalidInput(
            f"In {place}, {' and '.join(shown[i] for i in labels)} could each be the label. Choose "
            "with --label COLUMN (label= in Python); any other that holds numbers then goes to "
            "the model."
        )
    if label in chosen:
        raise InvalidInput(f"--label and --features both name {reading.label!r}. Drop one.")

    rest = [] if chosen else [i for i in free if i not in (label, *labels)]
    ids = [i for i in rest if names[i] in IDS or (header and i == 0 and not names[i])]
    remarks = [i for i in rest if _REMARKS.search(names[i]) and _is_prose(columns[i])]
    features = tuple(i for i in chosen or rest if i not in (*ids, *remarks, *ignored))
    for i in features:
        if header and i >= len(header):
            raise InvalidInput(
                f"The header of {place} names {len(header)} columns, but its rows have "
                f"{len(columns)}. Name every column, and put quotes round numbers with a decimal "
                "comma."
            )
        if i not in numeric and not any(cell.lower() in TRUTH for cell in columns[i]):
            raise InvalidInput(
                f"Column {shown[i]} of {place} holds no numbers, but "
                f"{next(filter(None, columns[i]), '')[:40]!r}. Encode it as the model expects, "
                f"name it with --label, or leave it out with --ignore {shown[i]} (ignore= in "
                "Python)."
            )
    if not features:
        raise InvalidInput(
            f"{place} has labels or ids but no features. Add their columns, or name them with "
            "--features."
        )

    # Whole numbers under "id", or under pandas' unnamed index, can hardly be anything else.
    fractions = [i for i in ids if re.search(r"\d[.,]\d*[1-9]", " ".join(columns[i]))]
    doubtful = {i for i in ids if names[i] in ("index", "name") or i in fractions} & numeric
    if left := " or ".join(shown[i] for i in sorted({*doubtful, *remarks})):
        warn(
            f"In {place}, the model does not get column {left}. Choose with --features or "
            "--ignore (features= or ignore= in Python)."
        )
    if reading.label is None and label in numeric and names[label] == "y" and not chosen:
        warn(
            f"In {place}, column {shown[label]} is taken for the label, and the model does not "
            "get it. Give --label y if so, and --label none if not (label= in Python)."
        )
    return features, label


def _is_prose(cells: list[str]) -> bool:
    """A column "comments" may count them, and a French "note" is a grade."""
    filled = [cell for cell in cells if cell and cell not in MISSING]
    return 2 * sum(map(looks_numeric, filled)) <= len(filled)


def _repeats(cells: list[str], labels: list[str]) -> bool:
    """Whether a column adds nothing to the labels: it is empty, the same, or names the classes."""
    pairs = set(zip(cells, labels, strict=True))
    one_to_one = len(pairs) == len(set(cells)) == len(set(labels)) < len(labels)
    return not any(cells) or cells == labels or (one_to_one and not any(map(looks_numeric, cells)))


def _positions(place: object, titles: list[str], given: Columns | None, flag: str) -> list[int]:
    """The positions of the columns that the value of `flag` names. The label is one, or none."""
    if not isinstance(given, str):
        items = given if isinstance(given, Iterable) else [] if given is None else [given]
        return [i for item in items for i in _positions(place, titles, str(item), flag)]
    wanted, several = plain(given), flag != "--label"
    found = [i for i, title in enumerate(titles) if title and title == wanted]
    found = found or [i for i, t in enumerate(titles) if t and t.casefold() == wanted.casefold()]
    if len(found) > 1:
        raise InvalidInput(f"{place} has several columns named {given!r}. Give {flag} a number.")
    if found or (not several and wanted.lower() == "none"):
        return found
    if re.fullmatch(r"\d+(-\d+)?" if several else r"\d+", wanted):
        ends = list(map(int, wanted.split("-")))
        if 1 <= ends[0] <= ends[-1] <= len(titles):
            return list(range(ends[0] - 1, ends[-1]))
    if several and "," in given:
        return _positions(place, titles, given.split(","), flag)
    some = ", ".join(filter(None, [*titles[:6], "..." * (len(titles) > 12), *titles[6:][-6:]]))
    raise InvalidInput(
        f"{place} has no column {given!r}. Give {flag} {some and f'one of {some}; '}a column's "
        f"number, from 1 to {len(titles)}; or {'a range, such as 1-2' if several else 'none'}."
    )


def check_columns(rows: Sequence[Sample], name: str, columns: Sequence[str]) -> None:
    """Refuse a table whose header differs from that of the row `name`: a model goes by position."""
    first_of_each_table = {id(row.columns): row for row in reversed(rows)}
    for row in first_of_each_table.values():
        pairs = zip_longest(row.columns or columns, columns, fillvalue="")
        for number, pair in enumerate(pairs, 1):
            # A file's first name may have lost its #, as the mark of a comment.
            if len({column.casefold().removeprefix("# " * (number == 1)) for column in pair}) > 1:
                new, old = (repr(column) if column else "absent" for column in pair)
                raise InvalidInput(
                    f"Feature {number} is {new} in {row.name} and {old} in {name}. Columns go to "
                    "the model by position, so give every table the same ones, in the same order, "
                    "or name them with --features."
                )
