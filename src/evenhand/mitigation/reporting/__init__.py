"""Results of `frontier` and `plan`."""
