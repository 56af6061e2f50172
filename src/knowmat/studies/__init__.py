"""The paper's studies. Each takes models and inputs and returns a `Result`."""

from knowmat.studies._result import Result

__all__ = ["Result"]
