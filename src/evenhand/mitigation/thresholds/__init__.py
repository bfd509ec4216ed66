"""One threshold for each group."""
