"""Paired comparison of candidate models with the current model, on the same people."""
