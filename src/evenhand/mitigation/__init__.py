"""Fitting and certifying policies."""
