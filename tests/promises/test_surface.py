"""A program that follows the docs keeps working, or the changelog gives its upgrade step."""

from pathlib import Path

from tests.promises import surface

CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
# Each line of surface.txt that no longer holds, and words of its upgrade step in the changelog.
RETIRED = {"km.patching(rule='hybrid') at keyword": "`patching` takes the secant rule by default"}


def test_whatever_has_gone_or_changed_has_an_upgrade_step():
    changelog = CHANGELOG.read_text("utf-8")
    explained = {fact for fact, step in RETIRED.items() if step and step in changelog}
    assert sorted(surface.recorded() - surface.current()) == sorted(explained)


def test_nothing_becomes_public_by_accident():
    new = sorted(surface.current() - surface.recorded())
    assert new == [], "If these are meant, run: python -m tests.promises.surface"
