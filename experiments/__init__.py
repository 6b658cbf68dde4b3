"""These experiments ask whether Lorimer's methods help. docs/reference/experiments.md has the findings.

A question, in questions/, compares several ways to train, which are its arms. A trial is one arm with one
seed.
"""
