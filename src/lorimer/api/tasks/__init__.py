"""This package works on tasks outside a run. It has a module for each `lorimer tasks` command.

Data sets are the exception: `lorimer.tasks.importers` imports them.
`gate.py` runs the gate on this machine, for these modules and for evaluations.
"""
