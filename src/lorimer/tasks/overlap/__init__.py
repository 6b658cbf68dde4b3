"""Finding duplicates."""
