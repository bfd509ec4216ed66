"""Audits of scores at every cutoff."""
