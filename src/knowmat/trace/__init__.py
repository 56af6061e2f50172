"""From a model and an input to a quiver: record one forward pass, then freeze it. Internal."""
