"""A run's episodes, in formats that other tools read."""
