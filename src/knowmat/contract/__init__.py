"""From a quiver to rows of J: plan, compute on one of two back ends, and check. Internal."""
