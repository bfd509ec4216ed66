"""SQL generation for rules: dialects, and conditions that match groups and bands."""
