"""Questions about the inside of a model that take more than one matrix."""
