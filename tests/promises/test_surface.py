"""A program that follows the docs keeps working, or the changelog gives its upgrade step."""

import pytest

from tests.promises import surface


def test_whatever_has_gone_or_changed_has_an_upgrade_step():
    changelog = surface.CHANGELOG.read_text("utf-8")
    gone = sorted(surface.recorded() - surface.current())
    assert [fact for fact in gone if not surface.has_upgrade_step(fact, changelog)] == []


def test_nothing_becomes_public_by_accident():
    new = sorted(surface.current() - surface.recorded())
    assert new == [], "If these are meant, run: python -m tests.promises.surface"


@pytest.mark.parametrize(
    ("fact", "step"),
    [
        ("km.patching(rule='hybrid') at keyword", "`km.patching` takes another `rule=`."),
        ("km.KnowledgeMatrix.svd", "`M.svd` is gone."),
        ("knowmat study detection --ood: value, default=None", "`knowmat study detection --ood`"),
    ],
)
def test_only_a_step_that_names_the_change_counts(fact, step):
    assert surface.has_upgrade_step(fact, f"### Upgrading\n| Other | {step} |\n### Added\n")
    assert not surface.has_upgrade_step(fact, f"### Upgrading\n| `rule` | `M` |\n### Added\n{step}")
