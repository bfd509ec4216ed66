"""Policies for scores: a monotone map of each group's quantiles."""
