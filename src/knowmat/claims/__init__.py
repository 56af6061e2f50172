"""The paper's identities and witnesses, checked numerically. Reached as `knowmat.audit`."""
