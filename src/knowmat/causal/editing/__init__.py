"""A model that runs with some of its parts set to other values."""
