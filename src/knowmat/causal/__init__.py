"""What a change to the input or to a layer would do: estimates, and tests of them by real runs."""
