"""This benchmark measures how a run's costs grow with its size, and whether a long run leaks."""
