"""One renderer of a `Document` for each output format."""
