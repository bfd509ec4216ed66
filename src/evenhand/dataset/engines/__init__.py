"""The readers of a dataset's rows: NumPy in memory, and narwhals inside a query engine."""
