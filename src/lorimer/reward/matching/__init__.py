"""This package holds the ready-made matches of a final answer against a task's own answer.

Start with scorer.py. markers.py finds where a reply marks its answer, and numbers.py reads the one number
that a reply gives.
"""
