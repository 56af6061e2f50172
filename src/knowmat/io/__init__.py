"""Models, inputs and results on disk. Internal: the public names are in `knowmat`."""
