"""What a study returns, and the three files that it writes."""

import csv
import html
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from knowmat.core.atomic import replacing
from knowmat.core.text import json_values
from knowmat.report.blocks import Block
from knowmat.stats import Estimate, Null
from knowmat.store.tensor_file import VERSION


@dataclass(frozen=True, repr=False)
class Result:
    """A finished study.

    Attributes:
        study: its name.
        summary: its findings, as JSON values. An estimate is {"value", "low", "high", "n"}.
        samples: the rows of samples.csv; `pandas.DataFrame(result.samples)` takes them.
        settings: the models, seeds and options that made it.
        versions: of Python and the packages that did the work.
        failed: what was left out, and why.
        defaults: what each model ran without, such as weights or normalisation.
    """

    study: str
    summary: dict[str, Any]
    samples: list[dict[str, Any]]
    settings: dict[str, Any]
    versions: dict[str, str]
    failed: dict[str, str]
    defaults: dict[str, str] = field(default_factory=dict)
    _lead: str = ""
    _blocks: Sequence[Block] = field(default=(), compare=False)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write samples.csv, summary.json and report.html into `folder`."""
        contents = {
            "samples.csv": _csv(self.samples),
            "summary.json": json.dumps(record_of(self), indent=1) + "\n",
            "report.html": self._html(),
        }
        for name, content in contents.items():
            with replacing(Path(folder).expanduser() / name) as file:
                file.write(content.encode(errors="backslashreplace"))

    def __repr__(self) -> str:
        failed = f", {len(self.failed):,} failed" if self.failed else ""
        return (
            f"<Result of {self.study}: {len(self.samples):,} samples{failed}; "
            f"summary has {', '.join(self.summary)}>"
        )

    def _repr_html_(self) -> str:
        page = html.escape(self._html())
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'

    def _html(self) -> str:
        from knowmat.report.study import study_html

        return study_html(self._lead, self._blocks, record_of(self))


def record_of(result: Result) -> dict[str, Any]:
    """What summary.json holds."""
    keys = ("study", "settings", "versions", "failed", "defaults", "summary")
    return {"knowmat_format": VERSION} | {key: getattr(result, key) for key in keys}


def blocks_of(result: Result) -> Sequence[Block]:
    """The tables and figures of the report."""
    return result._blocks


def plain(value: Any) -> Any:
    """`value` as strict JSON values, with each `Estimate` and `Null` as a dict."""
    return json_values(value, _statistic)


def _statistic(value: Any) -> dict[str, Any] | str:
    if isinstance(value, Null):
        return {"value": value.value, "p_value": value.p_value, "permutations": len(value.draws)}
    return asdict(value) if isinstance(value, Estimate) else str(value)


def _csv(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_defused, columns))
    writer.writerows([_defused(row.get(column)) for column in columns] for row in rows)
    return file.getvalue()


def _defused(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe marks it as text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + cell
    return cell
