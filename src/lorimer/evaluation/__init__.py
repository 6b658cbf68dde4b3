"""Scores on held-out tasks, with intervals."""
