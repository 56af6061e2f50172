"""Saved matrices, chosen by name, as `knowmat show` prints and draws them."""

import fnmatch
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import InvalidInput
from knowmat.core.progress import Progress
from knowmat.core.text import printable
from knowmat.explain.explanation import explanation_of
from knowmat.explain.matrices import matrix_record, matrix_text, plot_matrix
from knowmat.explain.outputs import drawn_outputs, outputs
from knowmat.explain.summary import TableRows
from knowmat.report.features import apart
from knowmat.report.inputs import is_table_row
from knowmat.report.record import Explanation
from knowmat.report.summary import Summary, summary_table, summary_values
from knowmat.report.summary_plot import plot_summary
from knowmat.report.terminal import listing
from knowmat.report.viewer import page_html
from knowmat.store.folder import open_store
from knowmat.store.format_1 import PAPER_SLOPE, is_paper
from knowmat.store.matrix_file import load

_MAX_FAILURES = 100


class Selection:
    """The matrices at `path` whose names match `patterns`. The first `limit` of them are shown.

    `columns` shows the matrix's own: no heat map, and a table's one-hot columns apart.
    """

    def __init__(
        self,
        path: Path,
        patterns: list[str] | None,
        classes: list[Any] | str | None,
        against: int | str | None,
        limit: int,
        columns: bool = False,
    ) -> None:
        if not path.exists():
            raise InvalidInput(f"There is no file or folder {path}. Check the path.")
        self._path, self._classes, self._against = path, classes, against
        self._store = open_store(path) if path.is_dir() else None
        self._matrices = {path.name: load(path)} if self._store is None else self._store
        self.chosen = (
            _matching(self._matrices, patterns, path) if patterns else list(self._matrices)
        )
        self._shown, self._columns = self.chosen[:limit], columns
        self._notes = []
        store = self._store
        rule = self._matrices[path.name].rule if store is None else store.settings["rule"]
        if is_paper(rule):
            self._notes.append(f"The rule is {rule}, {PAPER_SLOPE}.")
        if limit < len(self.chosen):
            count = f"{limit:,} of {len(self.chosen):,}"
            self._notes.append(f"These are the first {count}. Name others, or raise --limit.")
        named = [*(classes if isinstance(classes, list) else ()), against]
        if needed := {index for index in named if isinstance(index, int)}:
            for name in self._shown:
                _check_rows(name, self._matrices[name].classes, needed)

    @cached_property
    def summary(self) -> Summary | None:
        """Of all the chosen matrices, if they are several rows of a table."""
        if len(self.chosen) < 2 or not is_table_row(first := self._matrix(self.chosen[0])):
            return None
        return TableRows(self._matrices, first).summary(self.chosen, self._classes, self._against)

    def figure(self, patch: int | None) -> Figure:
        """A figure of the summary, or else of the first matrix."""
        if self.summary:
            return plot_summary(self.summary)
        first, columns = self._matrix(self.chosen[0]), self._columns
        return plot_matrix(
            first, self._classes, against=self._against, patch=patch, columns=columns
        )

    def page(self, patch: int | None) -> str:
        return page_html(
            self._path.resolve().name,
            self._explanations(),
            self._notes,
            patch=patch,
            columns=self._columns,
            keeps_class=isinstance(self._classes, list),
        )

    def record(self, limit: int | None) -> dict[str, Any]:
        """JSON values for the first `limit` matrices, or for all. Each keeps its own columns."""
        records = [
            {"name": name}
            | matrix_record(apart(self._matrices[name]), self._classes or "top5", self._against)
            for name in self.chosen[:limit]
        ]
        if self._store is None:
            return records[0]
        return {
            "settings": self._store.settings,
            "count": len(self._store),
            "pending": self._store.pending,
            "failures": self._store.failures,
            **({"summary": summary_values(self.summary)} if self.summary else {}),
            "matrices": records,
        }

    def text(self) -> str:
        store, classes, against = self._store, self._classes, self._against
        if len(self.chosen) == 1 or classes is not None or against is not None:
            parts = [matrix_text(self._matrix(n), classes or "top5", against) for n in self._shown]
        else:
            matrices = ((name, self._matrices[name]) for name in self._shown)
            parts = [listing((name, m, outputs(m, "top1")[0]) for name, m in matrices)]
        parts += self._notes
        if self.summary:
            parts.append(summary_table(self.summary))
        if store is not None and len(self.chosen) == len(store):
            counts = (("failed", len(store.failures)), ("pending", store.pending))
            rest = "".join(f", {count:,} {state}" for state, count in counts if count)
            if len(store) != 1 or rest:
                model = store.settings.get("model", "an unnamed model")
                heading = f"{store.folder}: {len(store):,} finished{rest}, by {model}"
                heading += f", rule {store.settings['rule']}"
                parts.insert(0, printable(heading))
            failures = list(store.failures.items())[:_MAX_FAILURES]
            parts.append("\n".join(printable(f"Failed: {name}: {why}") for name, why in failures))
        return "\n\n".join(filter(None, parts))

    def _matrix(self, name: str) -> KnowledgeMatrix:
        matrix = self._matrices[name]
        return apart(matrix) if self._columns else matrix

    def _explanations(self) -> Iterator[tuple[str, Explanation]]:
        with Progress("Drawing", len(self._shown), shown=len(self._shown) > 10) as progress:
            for name in self._shown:
                matrix = self._matrix(name)
                chosen = drawn_outputs(matrix, self._classes or "top5", self._against)
                target, *others = (output.index for output in chosen)
                label = matrix.about.origin.label
                if self._classes is None and isinstance(label, int) and label in matrix.classes:
                    others.append(label)
                yield name, explanation_of(matrix, target, chosen[0].against, others)
                progress.advance()


def _check_rows(name: str, held: Sequence[int], needed: set[int]) -> None:
    if missing := needed - set(held):
        raise InvalidInput(
            f"{name} has no row for class {missing.pop()}; its {len(held):,} rows start with "
            f"{', '.join(map(str, held[:8]))}. Choose among those, or compute it with other "
            "--classes."
        )


def _matching(matrices: Mapping[str, Any], patterns: list[str], path: Path) -> list[str]:
    found = []
    for pattern in patterns:
        # Only * is special: brackets are part of names such as test.npz[3].
        literal = re.sub(r"([\[?])", r"[\1]", pattern)
        matches = [pattern] if pattern in matrices else fnmatch.filter(matrices, literal)
        if not matches:
            failure = getattr(matrices, "failures", {}).get(pattern)
            # A name is the end of its file's path, and a table's rows add an index to it.
            near = [n for n in matrices if f"/{pattern}".endswith(f"/{n}") or pattern in n]
            guess = f"Did you mean {near[0]!r}? " if near else ""
            advice = failure or f"{guess}`knowmat show {path}` lists the names."
            raise InvalidInput(f"{path} has no matrix named {pattern!r}. {advice}")
        found += matches
    return list(dict.fromkeys(found))
