"""Which part of a model feeds which: the scores of edges, and real runs that test them."""
