"""The document model that every result builds, with suppression and one renderer for each format."""
