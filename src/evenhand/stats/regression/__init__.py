"""Least squares and logistic regression on groups and factors, in passes over batches of rows."""
