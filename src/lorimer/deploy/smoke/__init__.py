"""This package holds the smoke run, which is the train pipeline at its smallest.

`inputs.py` makes its model, tasks and config. `follow.py` watches it through Kubernetes, and `diagnosis.py`
says why it failed or cannot go on.
"""
