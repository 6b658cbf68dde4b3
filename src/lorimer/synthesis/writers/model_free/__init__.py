"""This package rewrites any task that has an oracle by fixed rules, so that the loop needs no API key.

The rules change how much help or clutter a task has, not its problem. `writer.py` says which technique
carries out which action. `head_starts.py` and `hints.py` make a task easier, `chaining.py` makes it harder,
and `varying.py` adds distracting files or renames the task's own.
"""
