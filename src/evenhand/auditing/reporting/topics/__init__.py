"""What each kind of audit adds to the report: its table columns, its findings and its method."""
