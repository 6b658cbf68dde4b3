"""Which episodes a run asks for: training groups, evaluation episodes and probes.

assignments.py derives all of them from the run's seed. probing.py runs probes to measure pass rates.
"""
