"""Figures, tables and pages. Nothing here computes a row or sweeps a model.

`record.py` has the numbers, an `Explanation`. `description.py` has what is shown of them, with
every scale and choice: `charts.py` builds its `Chart`, and `breakdown.py` its `Bars` and `Curves`.
The `*_plot.py` figures, the terminal's text and `viewer.py`'s page only draw those three.
"""
