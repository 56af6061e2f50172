"""Plots and HTML pages. Internal."""
