"""Matrices on the disk: single files, and the folders that `compute` writes."""
