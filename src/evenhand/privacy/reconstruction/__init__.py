"""Estimation of the distribution of true values from randomized reports, with confidence intervals."""
