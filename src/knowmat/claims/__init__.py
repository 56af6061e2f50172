"""The paper's identities and witnesses, checked numerically. Reached as `knowmat.audit`."""

from knowmat.claims._audit import audit

__all__ = ["audit"]
