"""A circuit as a page, a figure, DOT and text."""
