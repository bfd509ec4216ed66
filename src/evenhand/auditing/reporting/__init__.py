"""The report of an audit: one document for every kind of audit, in every output format."""
