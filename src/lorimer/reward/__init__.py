"""Scoring an episode by its task's tests, and checking that the reward was earned.

docs/reference/isolation.md explains each check, and what remains possible.
"""
