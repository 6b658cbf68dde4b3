"""This package builds a run's first pool of tasks, and chooses the tasks that the run holds out.

Start with seed_tasks.py. It puts the tasks through the gate (admission.py), splits those that pass
(selection.py and holding_out.py), and adds the rewrites of a run that this one continues (inheritance.py).
"""
