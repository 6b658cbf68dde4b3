"""A writer rewrites a task to make it harder, easier or different."""
