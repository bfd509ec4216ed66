"""The rows, search and summary that policies for classes and for scores share."""
