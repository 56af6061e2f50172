"""What is shown of an output's sources, and of the real runs that test its explanation."""

from typing import TYPE_CHECKING

from knowmat.core.text import OF_PROSE, visible
from knowmat.report.record import Explanation, aligned

if TYPE_CHECKING:
    import pandas as pd

LISTED_SOURCES = 5
Table = tuple[list[str], list[list[str]]]


def sources_rows(sources: "pd.DataFrame", title: str, longest: int) -> Table:
    """The header and the lines of the strongest. Heat is a share."""
    top = sources[:LISTED_SOURCES]
    texts = (visible(" ".join(text.split()), longest, OF_PROSE) for text in top["text"])
    shares = (f"{heat:z.0%}".replace("-", "−") for heat in top["heat"])
    return [visible(title, longest), "heat"], [
        list(line) for line in zip(texts, shares, strict=True)
    ]


def has_sentences(explanation: Explanation) -> bool:
    return explanation.sources is not None and len(explanation.sources.sentences) > 1


def checked_rows(explanation: Explanation, longest: int) -> Table:
    checked = explanation.checked
    assert checked is not None
    lines = []
    for row, real in zip(checked.itertuples(), aligned(0, *checked["real"])[1:], strict=True):
        estimate = f"{aligned(row.estimate)[0]}{' (heat)' * (row.measure == 'heat')}"
        name = " ".join(row.part.split()) if row.kind == "input" else f"{row.kind} {row.part}"
        lines.append([visible(name, longest, OF_PROSE), estimate, real])
    how = "set to the baseline's" if explanation.baseline else "removed"
    output = "the answer's logits" if explanation.answer is not None else "the output"
    return [f"really {how}", "estimate", f"fall of {output}"], lines
