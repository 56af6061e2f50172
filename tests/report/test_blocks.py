import math

from knowmat.report.blocks import Dots, Table, computed, is_above
from knowmat.stats import Estimate


def test_what_was_not_computed_is_left_out():
    missing = Estimate(math.nan, math.nan, math.nan, 0)
    columns = ["measure", "here", "control", "paper"]
    rows = [["cka", 0.0, None, 0.9], ["cca", missing, math.nan, 1.0], ["paper: RN", 1, None, None]]
    blocks = [
        Table("Some", columns, rows),
        Table("Only the paper's", columns, rows[1:]),
        Table("No rows", columns, []),
        Dots("Dots", "", {"a": {"here": 1.0}, "b": {"here": None, "paper": 2.0}}),
        Dots("No dots", "", {"a": {"here": None}}),
    ]
    assert computed(blocks) == [
        Table("Some", ["measure", "here", "paper"], [["cka", 0.0, 0.9], ["paper: RN", 1, None]]),
        Dots("Dots", "", {"a": {"here": 1.0}}),
    ]


def test_overlapping_or_missing_intervals_decide_nothing():
    low, middle, high = (Estimate(value, value - 1, value + 1, 9) for value in (0, 2, 4))
    assert is_above(high, low) is True and is_above(low, high) is False
    assert is_above(middle, low) is None and is_above(low, 0.5) is None
    assert is_above(Estimate(9, math.nan, math.nan, 1), low) is None
