"""From a quiver to rows of J: plan, compute on a back end, and check."""
