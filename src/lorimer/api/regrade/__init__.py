"""This package scores stored episodes under another reward. It only reads the run.

Start reading at `regrading.py`. It opens a run or an evaluation (`stored.py`), builds the new reward
(`settings.py`), chooses and reads groups of episodes (`groups.py`), and counts what changes (`changes.py`).
"""
