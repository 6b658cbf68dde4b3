"""Retrying a stage, recovering from damaged files, and reporting a failure."""
