"""A tape that runs again: recorded and frozen once, and bound to the numbers of each new input."""
