"""This package works on a task as a folder of files, without interpreting them.

`listing.py` finds task folders and lists them within the input limits. `contents.py` computes the hash that
identifies a task. `archives.py` lets many tasks share one repository, and `diff.py` shows what a rewrite
changed.
"""
