"""The public functions `fit_policy`, `frontier` and `plan`."""
