"""Randomization mechanisms, their privacy guarantees, and schemes that assign one to each column."""
