"""Reports for fitted policies."""
