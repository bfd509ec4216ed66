"""The input columns: their roles, their validation and their encoding into groups."""
