"""Choosing how each task should change, from its pass rate."""
