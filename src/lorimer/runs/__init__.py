"""What a run keeps in its store, and reading it."""
