"""Geometry and counterfactuals. Internal: the public names are in `knowmat`."""
