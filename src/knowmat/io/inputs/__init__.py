"""Inputs as users bring them: files, folders, arrays, tables, texts and data sets."""

from knowmat.io.inputs.sample import Content, Sample
from knowmat.io.inputs.sources import Inputs, open_inputs

__all__ = ["Content", "Inputs", "Sample", "open_inputs"]
