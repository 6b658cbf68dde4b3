"""This package generates the built-in tasks: small terminal jobs that even a tiny model can learn.

A `BuiltinSpec` determines a task completely, by its family, depth, breadth and seed. Start with
`generator.py`, which writes the task of a spec. `families/` has the sixteen kinds of job.
"""
