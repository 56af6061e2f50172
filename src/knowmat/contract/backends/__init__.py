"""The ways to pull rows through a quiver."""
