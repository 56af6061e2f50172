"""Cheaper orders of the same products, for jobs of many rows."""
# ruff: noqa: F401

from knowmat.contract.eliminate.pull import run
from knowmat.contract.eliminate.regions import find_regions
from knowmat.contract.eliminate.scheduling import Schedule, schedule
from knowmat.quiver import Quiver

LEAST_ROWS = 32
LEAST_WORK = 1e10


def is_worth_a_look(quiver: Quiver, rows: int) -> bool:
    return rows >= LEAST_ROWS and rows * quiver.cost >= LEAST_WORK


def saving(quiver: Quiver, rows: int) -> float:
    """The multiply-adds that each of so many rows would save."""
    if not is_worth_a_look(quiver, rows):
        return 0
    return sum(region.saving(rows) for region in find_regions(quiver, rows)) / rows
