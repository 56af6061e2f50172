"""Inputs as users bring them: files, folders, arrays, tables, texts and data sets."""

from knowmat.inputs.sources import Inputs, open_inputs

__all__ = ["Inputs", "open_inputs"]
