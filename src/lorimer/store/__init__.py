"""Where stages meet."""
