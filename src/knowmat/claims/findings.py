"""What a check measures, and what the audit reports."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from knowmat.core.text import printable
from knowmat.report.terminal import table

Verdict = Literal["pass", "fail", "not applicable", "too large"]
EXACT = 1e-10
"""The relative error that float64 rounding is allowed."""
VISIBLE = 1e-4
"""The least relative change that counts as one, where a claim says that something moves."""


class Inapplicable(Exception):
    """The claim's hypothesis does not hold for this model."""


@dataclass(frozen=True)
class Measured:
    """A check's result. `holds` is for the part of a claim that is not an equation."""

    error: float
    tolerance: float = EXACT
    note: str = ""
    holds: bool = True


@dataclass(frozen=True)
class Finding:
    """One claim. `error` and `tolerance` are None where nothing was measured; `note` says why."""

    name: str
    claim: str
    verdict: Verdict
    error: float | None = None
    tolerance: float | None = None
    note: str = ""


@dataclass(frozen=True, repr=False)
class Audit(Mapping[str, Finding]):
    """The findings, by name. Printing it gives the table."""

    model: str
    _findings: dict[str, Finding] = field(default_factory=dict)
    defaults: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether no claim failed. Claims that were not checked count neither way."""
        return all(finding.verdict != "fail" for finding in self.values())

    def __bool__(self) -> bool:
        return self.passed

    def __getitem__(self, name: str) -> Finding:
        return self._findings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._findings)

    def __len__(self) -> int:
        return len(self._findings)

    def __repr__(self) -> str:
        rows = [(f.claim, _number(f.error), _number(f.tolerance), f.verdict) for f in self.values()]
        header, *body = table(("claim", "error", "limit", "verdict"), rows, {0, 3}).split("\n")
        lines = [f"Audit of {self.model}", *self.defaults, "", header]
        for line, finding in zip(body, self.values(), strict=True):
            lines += [line, f"    {finding.note}"] if finding.note else [line]
        verdicts = [finding.verdict for finding in self.values()]
        passed, failed = verdicts.count("pass"), verdicts.count("fail")
        unchecked = len(self) - passed - failed
        lines += ["", f"{passed} passed, {failed} failed, {unchecked} not checked."]
        return printable("\n".join(lines))


def relative(actual: Tensor, expected: Tensor, scale: Tensor | float | None = None) -> float:
    """‖actual − expected‖ over `scale`, which is ‖expected‖ unless given."""
    actual, expected = actual.cpu(), expected.cpu()
    difference = (actual.double() - expected.double()).norm()
    scale = expected.double().norm() if scale is None else scale
    return 0.0 if difference == 0 else float(difference / scale)


def worst(*errors: float) -> float:
    """The largest error. Python's `max` may drop a NaN; this keeps it."""
    return max(errors, key=lambda error: (error != error, error))


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return "0" if value == 0 else f"{value:.1e}"
