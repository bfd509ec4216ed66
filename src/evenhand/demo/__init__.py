"""A simulated lender."""
