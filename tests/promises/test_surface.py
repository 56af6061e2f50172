"""Programs keep working: every public name, argument, default and flag is in surface.txt."""

from tests.promises import surface


def test_nothing_public_has_gone_or_changed():
    assert sorted(surface.recorded() - surface.current()) == []


def test_nothing_becomes_public_by_accident():
    new = sorted(surface.current() - surface.recorded())
    assert new == [], "If these are meant, run: python -m tests.promises.surface"
