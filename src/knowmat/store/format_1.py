"""Where format 1 differs from today's: its "chord" is the slope f(z)/z, which is called "paper"."""

from collections.abc import Mapping
from typing import Any

PAPER_SLOPE = "which takes each nonlinearity's slope as f(z)/z, and not as (f(z) − f(0))/z"

_RULES = {"chord": "paper", "hybrid": "paper-hybrid"}
_WRITTEN = {now: written for written, now in _RULES.items()}
# These studies used that slope, and did not list it among their settings.
_UNSAID = ("coherence", "detection", "mechanism")


def rule_in(version: int, rule: str) -> str:
    """Today's name for what `rule` means in a file or folder of this format."""
    return _RULES.get(rule, rule) if version == 1 else rule


def is_paper(rule: object) -> bool:
    return rule in _RULES.values()


def resuming(folder: object, rule: str) -> str:
    """What a run says when it continues such a folder with a rule that has been renamed."""
    return (
        f"{folder} has format 1, so it resumes with rule {rule}, {PAPER_SLOPE}. For rule "
        f"{_WRITTEN[rule]}, choose another folder."
    )


def as_meant(kind: str, written: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest's settings, with today's name for its rule."""
    settings = {**written, "rule": "chord"} if kind in _UNSAID else dict(written)
    if "rule" in settings:
        settings["rule"] = rule_in(1, settings["rule"])
    return settings


def as_written(kind: str, meant: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `as_meant`. Today's "chord" gets a name that no folder of format 1 has."""
    settings = dict(meant)
    if kind in _UNSAID and settings.get("rule") == "paper":
        del settings["rule"]
    elif "rule" in settings:
        settings["rule"] = (_WRITTEN | _RULES).get(settings["rule"], settings["rule"])
    return settings
